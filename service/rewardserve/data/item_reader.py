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
        self._renamed = renamed
        self._made_up = made_up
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
                metadata = decoded(item.get("metadata") or {})
                if not isinstance(metadata, dict):
                    metadata = {"metadata": metadata}
                item["metadata"] = routed | metadata
            Item.model_validate(item)
        except ROW_FAULTS as error:
            return describe_row_fault(error)
        return item

    def _item_of(self, values: Values) -> Row:
        item = {name: value for name, value in values.items() if name in Item.model_fields and value is not None}
        item |= self._conversation(values)
        if "prompt" not in item:
            prompt = prompt_of(values)
            if prompt is None:
                return item
            item["prompt"] = prompt
        context = in_context(values, item["prompt"])
        item |= {name: value for name, value in context.items() if value is not None}
        return item

    def _conversation(self, values: Values) -> Row:
        """The item's fields that the row does not already have under an item's names."""
        if values.get("completion") is not None or _has_plain_completions(values):
            return {}
        if any(values.get(name) is not None for name in PAIRED):
            sides = chosen_and_rejected(values)
            good, bad = sides
            if isinstance(good, list) and isinstance(bad, list) and all(isinstance(text, str) for text in good):
                return {"completions": good + bad}
            return split_sides(values, sides)
        if first_of(values, WHOLE) is not None and first_of(values, ("response", "output")) is None:
            fields = split_whole(values) or {}  # An `answer` beside it is the reference.
        elif "completion" in values and values.keys().isdisjoint({"response", "output", "steps", "completions"}):
            return {}  # Its completion is missing, and its `answer` is none.
        else:
            fields = shapes.unlabelled_fields(values, self._made_up)
        conversation = {name: fields[name] for name in ("prompt", "completions") if fields.get(name) is not None}
        if "reference" in fields and is_blank(values.get("reference")):
            conversation["reference"] = fields["reference"]
        if len(conversation.get("completions", ())) == 1 and values.get("completions") is None:
            [conversation["completion"]] = conversation.pop("completions")
        return conversation


def _has_plain_completions(values: Values) -> bool:
    """As against TRL's steps with their labels, and UltraFeedback's rated answers."""
    completions = values.get("completions")
    if not isinstance(completions, list):
        return completions is not None
    is_rated = any(isinstance(completion, dict) and "response" in completion for completion in completions)
    return not is_rated and is_blank(values.get("labels"))
