"""What the rest of the server knows of the engines, in this process or in their own. It imports no torch."""

import pickle
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rewardserve.config import Aggregate, ModelOptions
from rewardserve.errors import ItemError, TooLarge
from rewardserve.model.arrays import Floats
from rewardserve.model.calibration import Calibration
from rewardserve.model.rendered import Rendered
from rewardserve.model.spec import Spec


@dataclass(frozen=True)
class ModelSource:
    """Where a reward's model is, and how it is read."""

    path: str
    options: ModelOptions
    backbone: str | None = None
    choices: tuple[str, ...] = ()
    """For a language model that judges: the answers that it may give."""


class Parcel[T]:
    """A value that a process can pass on without unpickling it, and so without importing its library."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __getstate__(self) -> dict[str, bytes]:
        return {"_pickled": vars(self).get("_pickled") or pickle.dumps(self.value)}

    @cached_property
    def value(self) -> T:
        value: T = pickle.loads(vars(self)["_pickled"])
        return value


@dataclass(frozen=True)
class LoadedModel:
    """All that is needed to render for a model and to read its outputs. Its files may be gone by now."""

    engine: int
    """Never given to other weights, so ids cannot reach a model that they were not rendered for."""
    columns: slice
    """This head's share of the engine's outputs."""
    fingerprint: str
    """Of its files, its recipe and its arithmetic."""
    spec: Spec
    tokenizer: Parcel[Any]
    max_length: int
    facts: dict[str, Any]
    """For `/models`."""
    calibration: Calibration | None = None

    def own_outputs(self, outputs: Floats) -> Floats:
        """This head's columns of the engine's outputs, at its temperature."""
        if self.calibration and self.calibration.temperature:
            return outputs[:, self.columns] / np.float32(self.calibration.temperature)
        return outputs[:, self.columns]


@dataclass(slots=True)
class Outputs:
    items: list[Floats | ItemError]
    """For each item, [its positions, all heads' outputs side by side]."""
    computed_tokens: int
    queue_seconds: float = 0
    """Until its first item joined a batch."""

    def __reduce__(self) -> tuple[Any, ...]:
        """NumPy's own pickling takes longer than all the engine's work on a cached item."""
        items: list[Any] = []
        for item in self.items:
            if isinstance(item, ItemError):
                items.append(item)
            else:
                items.append((item.tobytes(), item.shape))
        return _unpickled_outputs, (items, self.computed_tokens, self.queue_seconds)


def _unpickled_outputs(items: list[Any], computed_tokens: int, queue_seconds: float) -> Outputs:
    arrays: list[Floats | ItemError] = []
    for item in items:
        if isinstance(item, ItemError):
            arrays.append(item)
        else:
            data, shape = item
            arrays.append(np.ndarray(shape, np.float32, data))
    return Outputs(arrays, computed_tokens, queue_seconds)


class EngineStatus(NamedTuple):
    alive: bool
    queued_tokens: int = 0
    queue_tokens: int = 0
    cached_tokens: int = 0
    cache_tokens: int = 0
    device_memory_bytes: int = 0


class Engines(Protocol):
    """One engine for each backbone, by its number."""

    async def load(self, sources: Mapping[str, ModelSource]) -> dict[str, LoadedModel]:
        """Loads the models as their files are now. Those on the same weights share one engine and cache."""

    async def probe(self, model: LoadedModel, aggregate: Aggregate | None) -> list[float]:
        """Its raw scores for some ordinary texts. Empty unless all are finite."""

    async def unload(self, engines: Collection[int]) -> None:
        """Returns once their memory is free."""

    def run(self, engine: int, items: Sequence[Rendered]) -> Awaitable[Outputs]:
        """Cancelling it drops the work that is left."""

    async def status(self) -> dict[int, EngineStatus]:
        """An engine that is missing from the result is dead."""


def check_size(tokens: int, queue_tokens: int) -> None:
    if tokens > queue_tokens:
        raise TooLarge(f"the request has over {queue_tokens} tokens, more than the queue holds; split it")
