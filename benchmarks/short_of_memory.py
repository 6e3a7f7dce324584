"""The `rewardserve` command, on a device that refuses one large batch in twenty."""

import random
from typing import Any

import torch

from rewardserve.backends.backbone import Backbone
from rewardserve.cli import main

if __name__ == "__main__":
    run, chance = Backbone.run_packed, random.Random(0)

    def run_or_refuse(self: Backbone, batch: Any) -> torch.Tensor:
        if len(batch.ids) > 40 and chance.random() < 0.05:
            raise torch.OutOfMemoryError
        return run(self, batch)

    Backbone.run_packed = run_or_refuse  # type: ignore[method-assign]
    main()
