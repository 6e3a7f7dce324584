"""What the families share that rate several objectives, and weigh them with a gate."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rewardserve.model.files import Folder
from rewardserve.model.heads import saved

_BY_DATA_SET = {
    "helpsteer": ["helpfulness", "correctness", "coherence", "complexity", "verbosity"],
    "ultrafeedback": ["overall_score", "instruction_following", "truthfulness", "honesty", "helpfulness"],
    "beavertails": ["is_safe"],
    "prometheus": ["score"],
    "argilla": ["overall_quality", "judge_lm"],
    "code": ["complexity", "style", "explanation", "instruction-following", "readability"],
}


class GatedHead(nn.Module):
    """Gives the objectives' values, those values as the gate weighs them, and their weights."""

    def __init__(self, values: nn.Module, gate: nn.Module, adjust: nn.Module | None = None) -> None:
        super().__init__()
        self.values = values
        self.gate = gate
        self.adjust = adjust or nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        values = self.values(features)
        return torch.cat([values, self.adjust(values), self.gate(features)], dim=-1)


class SoftmaxGate(nn.Module):
    def __init__(self, folder: Folder, layers: nn.Module, temperature: float) -> None:
        super().__init__()
        self.layers = layers
        self._temperature = temperature
        self._scale = saved(folder, "gating.logit_scale").item()

    def forward(self, features: Tensor) -> Tensor:
        weights: Tensor = (self.layers(features) / self._temperature).softmax(-1)
        return weights * self._scale


def objective_names(count: int) -> Sequence[str]:
    """No checkpoint's files name them. These models rate ArmoRM's nineteen, or only HelpSteer's five."""
    names = []
    for data_set, objectives in _BY_DATA_SET.items():
        names += [f"{data_set}-{objective}" for objective in objectives]
    if count in (len(names), len(_BY_DATA_SET["helpsteer"])):
        return names[:count]
    return [str(number) for number in range(count)]
