"""From a model's weights to a running engine."""

from concurrent.futures import Executor, ThreadPoolExecutor

from rewardserve.backends.budgets import Budgets
from rewardserve.backends.choice import choose_backend
from rewardserve.backends.cpu.int8 import Calibration
from rewardserve.backends.packed import PackedBackend
from rewardserve.backends.weights import Weights
from rewardserve.engine import allocator
from rewardserve.engine.engine import Engine
from rewardserve.engine.packed_runner import PackedRunner
from rewardserve.engine.padded_runner import PaddedRunner
from rewardserve.model.heads import Heads


def model_thread() -> ThreadPoolExecutor:
    """For all of torch's work, loading too: each further thread would get its own OpenMP team."""
    allocator.keep_freed_memory()
    return ThreadPoolExecutor(1, "model")


def start_engine(
    weights: Weights,
    heads: Heads,
    budgets: Budgets,
    worker: Executor,
    queue_tokens: int,
    calibration: Calibration | None = None,
) -> Engine:
    """To be called on the `worker`'s thread."""
    backend = choose_backend(weights, heads, budgets, calibration)
    allocator.release_freed_memory()  # Before the cache takes its own, or the peak would be their sum.
    if isinstance(backend, PackedBackend):
        backend.writes = heads.writes
        backend.reserve(budgets.cache_tokens)
        return Engine(PackedRunner(backend, budgets, heads.width), worker, queue_tokens)
    return Engine(PaddedRunner(backend, budgets), worker, queue_tokens)
