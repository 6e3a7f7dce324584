"""A row as an item of a request, and its results as new columns."""

from bisect import bisect_left
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from pydantic import ValidationError

from rewardserve.api.requests import Item
from rewardserve.client import Client, Result, ServerError
from rewardserve.data.columns import (
    CONTEXT,
    PAIRED,
    WHOLE,
    Values,
    chosen_and_rejected,
    in_context,
    prompt_of,
    split_sides,
    split_whole,
)
from rewardserve.data.messages import decoded
from rewardserve.data.tables import Record, Renamed, column_key, keyed
from rewardserve.errors import describe
from rewardserve.wire import best_first

Row = dict[str, Any]
Group = list[Row | str]
"""Items that must be in one request. In an item's place may stand what is wrong with its row."""

COLUMNS = (*Item.model_fields, *CONTEXT, *PAIRED, *WHOLE)


def item_of(values: Values) -> Row:
    """A row has the fields of an item, or else a pair, or a whole conversation."""
    item = {name: value for name, value in values.items() if name in Item.model_fields and value is not None}
    if "completion" in item or "completions" in item:
        if "prompt" not in item and (prompt := prompt_of(values)) is not None:
            item["prompt"] = prompt
    elif any(values.get(name) is not None for name in PAIRED):
        good, bad = sides = chosen_and_rejected(values)
        if isinstance(good, list) and isinstance(bad, list) and all(isinstance(each, str) for each in good):
            item["completions"] = good + bad
        else:
            item |= split_sides(values, sides)
    elif found := split_whole(values):
        item |= {"prompt": found["prompt"], "completion": found["completions"][0]}
    if "prompt" in item:
        item |= {name: value for name, value in in_context(values, item["prompt"]).items() if value is not None}
    return item


@dataclass(frozen=True)
class Scorer:
    client: Client
    options: dict[str, Any]
    renamed: Renamed
    routed_by: list[str]
    """The keys of metadata that a route reads. A column of that name stands for one."""

    def item(self, record: Record) -> Row | str:
        if record.problem:
            return record.problem
        try:
            values = keyed(record.values, self.renamed)
            item = item_of(values)
            routed = {key: values[column_key(key)] for key in self.routed_by if column_key(key) in values}
            if routed:
                own = decoded(item.get("metadata") or {})
                item["metadata"] = routed | (own if isinstance(own, dict) else {"metadata": own})
            Item.model_validate(item)
        except ValidationError as error:
            return describe(error.errors())
        except (ValueError, TypeError) as error:
            return str(error)
        return item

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
