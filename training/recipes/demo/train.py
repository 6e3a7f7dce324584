"""Trains one LoRA adapter under the demo's three heads, so that they share a backbone and its cache.

python training/recipes/demo/train.py DATA OUTPUT

rewardtrain trains one kind at a time. This takes its renderer and its prefix tree, and adds the three losses.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import batched, chain, islice
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import peft
import torch
from lessons import Lessons, Reading
from questions import read_questions
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from rewardserve.backends.backbone import Backbone
from rewardserve.model.files import Folder
from rewardserve.model.formats import native

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
RANK = 8
# The lowest third is left as it is, which spares its backward pass.
ADAPTED_LAYERS = range(10, 30)


@dataclass(frozen=True)
class Stage:
    questions: dict[str, int]
    """How many from each source."""
    questions_in_a_step: int
    learning_rate: float


STAGES = [
    Stage({"word problems": 1600, "facts": 600, "sums": 1000}, questions_in_a_step=4, learning_rate=7e-4),
    # Without this one, a bare number looks like an answer that broke off.
    Stage(
        {"word problems": 140, "facts": 50, "sums": 350, "brief sums": 450}, questions_in_a_step=8, learning_rate=4e-4
    ),
]
CENTRING = {"word problems": 60, "sums": 70, "brief sums": 30}


def outputs_of(backbone: Backbone, heads: nn.ModuleDict, readings: list[Reading]) -> list[Tensor]:
    """[positions, its head's outputs] for each reading, from one pass."""
    items = [reading.item for reading in readings]
    features = backbone(items).split([len(item.positions) for item in items])
    return [heads[reading.kind](rows) for reading, rows in zip(readings, features, strict=True)]


def question_loss(readings: list[Reading], outputs: list[Tensor], wins: dict[str, list[bool]]) -> Tensor:
    """The first reading is the bt's of the right answer. `wins` gains whether the right answer led, by fault."""
    terms: dict[str, list[Tensor]] = defaultdict(list)
    best = outputs[0][0, 0]
    for reading, output in zip(readings, outputs, strict=True):
        labels = torch.full([len(output)], int(reading.fault is None))
        side = "right" if reading.fault is None else "spoiled"
        if reading.kind == "prm":
            terms[f"{side} steps"].append(cross_entropy(output, labels))
        elif reading.kind == "orm":
            losses = binary_cross_entropy_with_logits(output[:, 0], labels.float(), reduction="none")
            # The last token gives the score, so it counts as much as all the others.
            terms[f"{side} tokens"].append((losses.mean() + losses[-1]) / 2)
        elif reading.fault:
            score = output[0, 0]
            terms["pairs"].append(-logsigmoid(best - score) + 0.01 * (best + score) ** 2)
            wins[reading.fault].append(bool(best > score))
    return torch.stack([torch.stack(group).mean() for group in terms.values()]).sum()


def train(model: Any, heads: nn.ModuleDict, lessons: Lessons, stage: Stage) -> None:
    backbone = Backbone(model.get_base_model().base_model)
    backbone.pack(True)
    weights = [weight for weight in (*model.parameters(), *heads.parameters()) if weight.requires_grad]
    steps = list(batched(lessons.draw(stage.questions), stage.questions_in_a_step))
    optimizer = torch.optim.AdamW(weights, stage.learning_rate, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 20, len(steps))
    wins: dict[str, list[bool]] = defaultdict(list)
    for number, step in enumerate(steps, start=1):
        groups = [lessons.readings(question) for question in step]
        outputs = iter(outputs_of(backbone, heads, list(chain(*groups))))
        losses = [question_loss(group, list(islice(outputs, len(group))), wins) for group in groups]
        loss = torch.stack(losses).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if number % 25 == 0:
            shares = ", ".join(f"{fault} {np.mean(won):.0%}" for fault, won in sorted(wins.items()))
            print(f"step {number} of {len(steps)}: loss {loss:.2f}; the bt sees {shares}", flush=True)
            wins.clear()


@torch.no_grad()
def centre(model: Any, heads: nn.ModuleDict, lessons: Lessons) -> None:
    """Puts one half where right answers and changed numbers are mistaken equally often.

    The other faults are easy, so training leaves whatever is in doubt on the side of right.
    """
    backbone = Backbone(model.get_base_model().base_model)
    backbone.pack(True)
    logits: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    for question in lessons.draw(CENTRING):
        readings = [reading for reading in lessons.readings(question) if reading.fault in (None, "a changed number")]
        for reading, output in zip(readings, outputs_of(backbone, heads, readings), strict=True):
            if reading.kind == "prm":
                logits["prm", reading.fault] += (output[:, 1] - output[:, 0]).tolist()
            elif reading.kind == "orm" and reading.item.positions[-1] == len(reading.item.ids) - 2:  # The turn's end.
                logits["orm", reading.fault].append(float(output[-1, 0]))
    for kind in ("orm", "prm"):
        right = np.array(logits[kind, None])
        changed = np.array(logits[kind, "a changed number"])
        threshold = min(right, key=lambda cut: abs(np.mean(right < cut) - np.mean(changed >= cut)))
        heads.get_parameter(f"{kind}.bias")[-1] -= threshold
        print(f"the {kind} moves by {-threshold:.2f}, and is then wrong about {np.mean(right < threshold):.0%} of each")


def save(model: Any, heads: nn.ModuleDict, lessons: Lessons, base: Folder, output: Path) -> None:
    adapter = output / "adapter"
    model.peft_config["default"].save_pretrained(adapter)
    halved = {name: weight.half() for name, weight in peft.get_peft_model_state_dict(model).items()}
    save_file(halved, adapter / "adapter_model.safetensors")
    for kind, spec in lessons.specs.items():
        (output / kind).mkdir(exist_ok=True)
        native.write_head(output / kind, spec, heads[kind], base, adapter="../adapter")


def main(data: Path, output: Path) -> None:
    random = Random(0)
    torch.manual_seed(0)
    pool = [question for question in read_questions(data, random) if not question.is_held_out]
    base = Folder(MODEL, REVISION)
    lessons = Lessons(base, pool, random)
    projections = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=projections,
        layers_to_transform=list(ADAPTED_LAYERS),
    )
    model = peft.get_peft_model(base.load(AutoModelForCausalLM, dtype=torch.float32), lora)
    lora.base_model_name_or_path, lora.revision = MODEL, REVISION
    heads = nn.ModuleDict()
    for kind, spec in lessons.specs.items():
        heads[kind] = nn.Linear(base.config.hidden_size, spec.outputs, bias=kind != "bt")
    for weight in heads.parameters():
        nn.init.zeros_(weight)
    for stage in STAGES:
        train(model, heads, lessons, stage)
    centre(model, heads, lessons)
    save(model, heads, lessons, base, output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
