"""The `rewardserve` command, on a device that refuses one large batch in twenty."""

import multiprocessing
import os
import random
from typing import Any

from rewardserve.cli import main


def refuse_some_batches() -> None:
    import torch  # Late, so that only the process that runs the model has it.

    from rewardserve.backends.packed import PackedBackend

    start, chance = PackedBackend.start, random.Random(0)

    def start_or_refuse(self: PackedBackend, runs: Any, wide: bool = False) -> Any:
        if sum(len(run.ids) for run in runs) > 40 and chance.random() < 0.05:
            raise torch.OutOfMemoryError
        return start(self, runs, wide)

    PackedBackend.start = start_or_refuse  # type: ignore[method-assign]


# The server's other processes import this module again as they start.
if os.environ.get("REWARDSERVE_FRONTS") == "0" or multiprocessing.current_process().name == "the engine's process":
    refuse_some_batches()
if __name__ == "__main__":
    main()
