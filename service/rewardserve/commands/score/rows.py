"""Rows' items in one request, and their results as new columns."""

from bisect import bisect_left
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from rewardserve.client import Client, Result, ServerError
from rewardserve.data.item_reader import ItemReader, Row
from rewardserve.wire import best_first

Group = list[Row | str]
"""Items that must be in one request. In an item's place may stand what is wrong with its row."""


@dataclass(frozen=True)
class Scorer:
    client: Client
    options: dict[str, Any]
    item: ItemReader

    def columns(self, groups: list[Group]) -> list[Row]:
        """For each of the groups' rows, in order."""
        items = [item for group in groups for item in group]
        try:
            result = self.client.score_items([item for item in items if not isinstance(item, str)], **self.options)
        except ServerError as error:
            if error.status not in (413, 422):
                raise
            if len(groups) > 1:  # One of them has spoilt the request.
                return [row for group in groups for row in self.columns([group])]
            return [{"error": item if isinstance(item, str) else error.message} for item in items]
        rows, start = [], 0
        for item in items:
            end = start + completions_in(item)
            rows.append({"error": item} if isinstance(item, str) else _columns(item, result, range(start, end)))
            start = end
        return rows


def completions_in(item: Row | str) -> int:
    if isinstance(item, str):
        return 0
    return len(item["completions"]) if "completions" in item else 1


def _columns(item: Row, result: Result, indices: range) -> Row:
    lists: dict[str, list[Any]] = {"score": result.scores, "advantage": result.advantages, "detail": result.details}
    if "completions" in item:
        added: Row = {f"{name}s": values[indices.start : indices.stop] for name, values in lists.items() if values}
        best = next((n for n in best_first(added.get("scores", []), []) if added["scores"][n] is not None), None)
        added |= {"best_index": best, "best": None if best is None else item["completions"][best]}
    else:
        added = {name: values[indices.start] for name, values in lists.items() if values}
    first = bisect_left(result.errors, indices.start, key=itemgetter("index"))
    errors = [error for error in result.errors[first : first + 3] if error["index"] in indices]
    problems = [f"completion {error['index'] - indices.start}:{error['message'].partition(':')[2]}" for error in errors]
    return added | {"error": "; ".join(problems)} if problems else added
