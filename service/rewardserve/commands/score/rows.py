"""Rows' items in one request, and their results as new columns."""

from bisect import bisect_left
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from rewardserve.client import Client, Result, ServerError
from rewardserve.data.item_reader import ItemReader, Row
from rewardserve.wire import best_first

Group = list[Row | str]
"""Items that must be in one request. A string in an item's place says what is wrong with its row."""

_MOST_ERRORS_SHOWN = 3


@dataclass(frozen=True)
class Scorer:
    client: Client
    options: dict[str, Any]
    item: ItemReader

    def columns(self, groups: list[Group]) -> list[Row]:
        """The columns to add to each of the groups' rows, in order."""
        items = [item for group in groups for item in group]
        valid_items = [item for item in items if not isinstance(item, str)]
        try:
            result = self.client.score_items(valid_items, **self.options)
        except ServerError as error:
            if error.status not in (413, 422):
                raise
            if len(groups) > 1:  # One of them has spoilt the request.
                return [row for group in groups for row in self.columns([group])]
            return [{"error": item if isinstance(item, str) else error.message} for item in items]
        rows = []
        start = 0
        for item in items:
            if isinstance(item, str):
                rows.append({"error": item})
                continue
            end = start + completions_in(item)
            rows.append(_columns(item, result, range(start, end)))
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
        added |= _best_columns(item["completions"], added.get("scores", []))
    else:
        added = {name: values[indices.start] for name, values in lists.items() if values}
    problems = _problems(result, indices)
    if problems:
        added["error"] = "; ".join(problems)
    return added


def _best_columns(completions: list[Any], scores: list[float | None]) -> Row:
    for index in best_first(scores, []):
        if scores[index] is not None:
            return {"best_index": index, "best": completions[index]}
    return {"best_index": None, "best": None}


def _problems(result: Result, indices: range) -> list[str]:
    """A row's first errors. The server numbers them within the request, and these are numbered within the row."""
    first = bisect_left(result.errors, indices.start, key=itemgetter("index"))
    problems = []
    for error in result.errors[first : first + _MOST_ERRORS_SHOWN]:
        if error["index"] in indices:
            _, _, reason = error["message"].partition(":")
            problems.append(f"completion {error['index'] - indices.start}:{reason}")
    return problems
