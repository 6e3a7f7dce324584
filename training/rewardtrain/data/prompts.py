"""A random sample of the prompts of unlabelled data, each with some of its completions."""

import random
from collections.abc import Iterator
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

    def offer(self, sample: Sample, most: int, rng: random.Random) -> None:
        """Reservoir sampling: of all that are offered, each is as likely to be among the `most` that stay."""
        self.seen += 1
        if self.seen <= most:
            self.samples.append(sample)
            return
        index = rng.randrange(self.seen)
        if index < most:
            self.samples[index] = sample

    def item(self, completions: list[Any]) -> dict[str, Any]:
        return self.context | Item.model_construct(completions=completions).model_dump(exclude_none=True)


def sample_prompts(settings: MeasureSettings, reader: ItemReader, prompts: int, completions: int) -> list[Prompt]:
    """At most so many of each, wherever their rows lie. Those with the lowest hashes are kept, so memory is bounded."""
    rng = random.Random(0)
    kept: dict[bytes, Prompt] = {}
    highest_key = b"\xff" * 16
    for line, item in checked(_read_items(settings, reader), settings.data):
        samples = Item.model_validate(item).samples()
        if not samples or (settings.held_out and place_of(samples[0]) >= settings.held_out):
            continue
        key = task_key(samples[0])
        if key > highest_key:
            continue
        context = {name: value for name, value in item.items() if name not in ("completion", "completions")}
        prompt = kept.setdefault(key, Prompt(line, context))
        for sample in samples:
            prompt.offer(sample, completions, rng)
        if len(kept) > 2 * prompts:
            kept = _lowest(kept, prompts)
            highest_key = max(kept)
    return list(_lowest(kept, prompts).values())


def _read_items(settings: MeasureSettings, reader: ItemReader) -> Iterator[tuple[int, dict[str, Any]] | Problem]:
    for record in read_records(settings.data, settings):
        item = reader(record)
        if isinstance(item, str):
            yield Problem(record.line, item)
        else:
            yield record.line, item


def _lowest(prompts: dict[bytes, Prompt], count: int) -> dict[bytes, Prompt]:
    return {key: prompts[key] for key in sorted(prompts)[:count]}
