"""A row of any known shape, as an item of a request. It needs no labels."""

from collections.abc import Sequence
from typing import Any

from rewardserve.data import shapes
from rewardserve.data.columns import (
    CONTEXT,
    PAIRED,
    WHOLE,
    Values,
    chosen_and_rejected,
    first_of,
    in_context,
    is_blank,
    prompt_of,
    split_sides,
    split_whole,
)
from rewardserve.data.item import Item
from rewardserve.data.messages import decoded
from rewardserve.data.tables import Record, Renamed, column_key, keyed
from rewardserve.errors import ROW_FAULTS, describe_row_fault
from rewardserve.wire import ModelInfo

Row = dict[str, Any]

COLUMNS = {*Item.model_fields, *CONTEXT, *WHOLE, *shapes.COLUMNS}
"""Those that a header is known by."""


class ItemReader:
    def __init__(self, renamed: Renamed, rewards: Sequence[ModelInfo], made_up: bool = False) -> None:
        """A column that one of the `rewards` routes by joins the metadata. `made_up` is as for `unlabelled_fields`."""
        self._renamed, self._made_up = renamed, made_up
        self._routed_by = [reward["by"] for reward in rewards if "by" in reward]

    def __call__(self, record: Record) -> Row | str:
        """The item, or what is wrong with the row."""
        if record.problem:
            return record.problem
        try:
            values = keyed(record.values, self._renamed)
            item = self._item_of(values)
            routed = {key: values[column_key(key)] for key in self._routed_by if column_key(key) in values}
            if routed:
                own = decoded(item.get("metadata") or {})
                item["metadata"] = routed | (own if isinstance(own, dict) else {"metadata": own})
            Item.model_validate(item)
        except ROW_FAULTS as error:
            return describe_row_fault(error)
        return item

    def _item_of(self, values: Values) -> Row:
        item = {name: value for name, value in values.items() if name in Item.model_fields and value is not None}
        item |= self._conversation(values)
        if "prompt" not in item and (prompt := prompt_of(values)) is not None:
            item["prompt"] = prompt
        if "prompt" in item:
            item |= {name: value for name, value in in_context(values, item["prompt"]).items() if value is not None}
        return item

    def _conversation(self, values: Values) -> Row:
        """What its own fields do not already say as an item's would."""
        if values.get("completion") is not None or _has_plain_completions(values):
            return {}
        if any(values.get(name) is not None for name in PAIRED):
            good, bad = sides = chosen_and_rejected(values)
            if isinstance(good, list) and isinstance(bad, list) and all(isinstance(each, str) for each in good):
                return {"completions": good + bad}
            return split_sides(values, sides)
        if first_of(values, WHOLE) is not None and first_of(values, ("response", "output")) is None:
            fields = split_whole(values) or {}  # An `answer` beside it is the reference.
        elif "completion" in values and values.keys().isdisjoint({"response", "output", "steps", "completions"}):
            return {}  # Its completion is missing, and its `answer` is none.
        else:
            fields = shapes.unlabelled_fields(values, self._made_up)
        found = {name: fields[name] for name in ("prompt", "completions") if fields.get(name) is not None}
        if "reference" in fields and is_blank(values.get("reference")):
            found["reference"] = fields["reference"]
        if len(found.get("completions", ())) == 1 and values.get("completions") is None:
            [found["completion"]] = found.pop("completions")
        return found


def _has_plain_completions(values: Values) -> bool:
    """As against TRL's steps with their labels, and UltraFeedback's rated answers."""
    completions = values.get("completions")
    if not isinstance(completions, list):
        return completions is not None
    is_rated = any(isinstance(each, dict) and "response" in each for each in completions)
    return not is_rated and is_blank(values.get("labels"))
