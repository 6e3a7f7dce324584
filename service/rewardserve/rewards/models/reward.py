"""A reward model: render, run on its backbone's engine, read out."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from threading import Event
from typing import Any

from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Completion, Sample, Steps
from rewardserve.engine.protocol import Engines, LoadedModel, check_size
from rewardserve.errors import ItemError, SetupError
from rewardserve.model.arrays import Floats, Ints, ints
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.scores import default_aggregate
from rewardserve.rewards.fingerprints import fingerprint
from rewardserve.rewards.models.readout import read_out
from rewardserve.rewards.protocol import ItemScore, RewardSettings, ScoreBatch

# After so many items or seconds, a request gives way to others, and stops if its caller has left.
_TURN_ITEMS = 32
_TURN_SECONDS = 0.05
# Up to this much text is rendered on the event loop. It takes a few milliseconds, so a thread would not pay.
_QUICK_CHARACTERS = 16_000
_CHARACTERS_PER_TURN = 50


class ModelReward:
    def __init__(
        self, name: str, settings: RewardSettings, loaded: LoadedModel, engines: Engines, rendering: Executor
    ) -> None:
        self.name = name
        self.settings = settings
        self.facts = loaded.facts
        self.fingerprint = fingerprint(settings, loaded.fingerprint)
        self.kind: str = loaded.spec.kind
        self.renderer = Renderer(loaded.tokenizer.value, loaded.spec, loaded.max_length)
        self.loaded = loaded
        self._spec = loaded.spec
        self._engines = engines
        self._rendering = rendering

    def weigh(self, objectives: Mapping[str, float]) -> None:
        """The score becomes the weighted sum of these. The others count for nothing."""
        unknown = [name for name in objectives if name not in self._spec.objectives]
        if unknown:
            known = ", ".join(self._spec.objectives) or "none"
            raise SetupError(f"objectives: its checkpoint has no {unknown[0]!r}; it has {known}")
        weights = tuple(objectives.get(name, 0.0) for name in self._spec.objectives)
        self._spec = self._spec.model_copy(update={"objective_weights": weights})

    def describe(self) -> dict[str, Any]:
        spec = self._spec
        shown = {"rendering", "system", "classes", "labels", "step_marker", "step_separator"}
        shown |= {"objectives", "objective_weights"}
        return {
            **spec.model_dump(include=shown, exclude_defaults=True),
            **self.facts,
            "max_length": self.renderer.max_length,
            "defaults": {"aggregate": default_aggregate(spec)},
        }

    async def render(self, samples: Sequence[Sample], options: ScoreOptions) -> list[Rendered | ItemError]:
        items: list[Rendered | ItemError] = []
        tokens = 0
        while len(items) < len(samples):
            batch = samples[len(items) : len(items) + _TURN_ITEMS]
            is_quick = len(samples) <= _TURN_ITEMS and sum(map(_effort, batch)) <= _QUICK_CHARACTERS
            if is_quick:
                rendered = self._render(batch, options)
            else:
                rendered = await self._render_aside(batch, options)
            for item in rendered:
                if isinstance(item, Rendered):
                    tokens += len(item.ids)
                elif options.on_error != "null":
                    raise item.at(len(items))
                items.append(item)
            check_size(tokens, self.facts["queue_tokens"])
        return items

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
        began = time.perf_counter()
        items = await self.render(samples, options)
        tokenize_seconds = time.perf_counter() - began
        good = [item for item in items if isinstance(item, Rendered)]
        done = await self._engines.run(self.loaded.engine, good)
        outputs = iter(done.items)
        scores: list[ItemScore | ItemError] = []
        for count, item in enumerate(items, start=1):
            if isinstance(item, ItemError):
                scores.append(item)
            else:
                scores.append(self._read_out(item, next(outputs), options))
            if count % _TURN_ITEMS == 0:
                await asyncio.sleep(0)
        seconds = {"tokenize": tokenize_seconds, "queue": done.queue_seconds}
        return ScoreBatch(scores, sum(len(item.ids) for item in good), done.computed_tokens, seconds)

    async def write(self, ids: Ints, most: int) -> tuple[Floats, int]:
        """For a judge: a row for each token that it writes after `ids`, and how many tokens that took to compute."""
        done = await self._engines.run(self.loaded.engine, [Rendered(ids, ints([len(ids) - 1]), writes=most)])
        rows = done.items[0]
        if isinstance(rows, ItemError):
            raise rows
        return self.loaded.own_outputs(rows), done.computed_tokens

    def _read_out(self, item: Rendered, rows: Floats | ItemError, options: ScoreOptions) -> ItemScore | ItemError:
        if isinstance(rows, ItemError):
            return rows
        return read_out(self._spec, item, self.loaded.own_outputs(rows), options)

    async def _render_aside(self, samples: Sequence[Sample], options: ScoreOptions) -> list[Rendered | ItemError]:
        abandoned = Event()
        try:
            return await asyncio.wrap_future(self._rendering.submit(self._render, samples, options, abandoned))
        finally:
            abandoned.set()

    def _render(
        self, samples: Sequence[Sample], options: ScoreOptions, abandoned: Event | None = None
    ) -> list[Rendered | ItemError]:
        """As many of them as one turn has time for."""
        items: list[Rendered | ItemError] = []
        end = time.monotonic() + _TURN_SECONDS
        for sample in samples:
            if items and time.monotonic() > end:
                break
            try:
                items.append(self.renderer.render(sample, options.step_separator, options.truncate, abandoned))
            except ItemError as error:
                items.append(error.with_traceback(None))
        return items


def _effort(sample: Sample) -> float:
    """Its rendering's cost in characters, or infinity where that cannot be told at a glance."""
    variables = sample.chat_template_kwargs or {}
    if sample.tools or not all(isinstance(value, bool) for value in variables.values()):
        return math.inf
    if sample.verbatim:
        return len(sample.verbatim.content)
    return _side_effort(sample.prompt) + _side_effort(sample.completion)


def _side_effort(side: Completion) -> float:
    if isinstance(side, str):
        return len(side)
    if isinstance(side, Steps):
        return sum(map(len, side.steps)) + _CHARACTERS_PER_TURN * len(side.steps)
    plain = [turn.text for turn in side if turn.is_plain]
    if len(plain) < len(side):
        return math.inf
    return sum(map(len, plain)) + _CHARACTERS_PER_TURN * len(side)
