"""A random sample of the prompts of unlabelled data, each with some of its completions."""

import random
from dataclasses import dataclass, field
from typing import Any

from rewardserve.data.item import Item
from rewardserve.data.item_reader import ItemReader
from rewardserve.data.sample import Sample, task_key
from rewardtrain.data import Problem, checked, read_records
from rewardtrain.data.rows import place_of
from rewardtrain.settings import MeasureSettings


@dataclass
class Prompt:
    line: int
    context: dict[str, Any]
    """Its item's fields, but for the completions."""
    samples: list[Sample] = field(default_factory=list)
    seen: int = 0

    def item(self, completions: list[Any]) -> dict[str, Any]:
        return self.context | Item.model_construct(completions=completions).model_dump(exclude_none=True)


def sample_prompts(settings: MeasureSettings, reader: ItemReader, prompts: int, completions: int) -> list[Prompt]:
    """At most so many of each, wherever their rows lie. Those with the lowest hashes are kept, so memory is bounded."""
    chance, kept, highest = random.Random(0), dict[bytes, Prompt](), b"\xff" * 16
    read = ((record.line, reader(record)) for record in read_records(settings.data, settings))
    for line, item in checked(
        (Problem(n, row) if isinstance(row, str) else (n, row) for n, row in read), settings.data
    ):
        samples = Item.model_validate(item).samples()
        if not samples or (settings.held_out and place_of(samples[0]) >= settings.held_out):
            continue
        key = task_key(samples[0])
        if key > highest:
            continue
        context = {name: value for name, value in item.items() if name not in ("completion", "completions")}
        prompt = kept.setdefault(key, Prompt(line, context))
        for sample in samples:
            prompt.seen += 1
            if prompt.seen <= completions:
                prompt.samples.append(sample)
            elif (place := chance.randrange(prompt.seen)) < completions:
                prompt.samples[place] = sample
        if len(kept) > 2 * prompts:
            kept = {key: kept[key] for key in sorted(kept)[:prompts]}
            highest = max(kept)
    return [kept[key] for key in sorted(kept)[:prompts]]
