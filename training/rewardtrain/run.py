"""One training run, from settings to a checkpoint."""

import hashlib
import logging
from typing import Any

import torch
from transformers import set_seed

from rewardserve.engine import allocator
from rewardserve.errors import SetupError
from rewardserve.model.device import choose_dtype
from rewardserve.model.rendering.renderer import Renderer
from rewardtrain.card import write_card
from rewardtrain.data import is_held_out, read_rows
from rewardtrain.data.rows import Row, has_neutral
from rewardtrain.examples import Example, ExampleMaker
from rewardtrain.loop import RewardTrainer, training_arguments
from rewardtrain.models import frozen_head, whole_model
from rewardtrain.settings import MECHANICAL, ONLY_FOR, Settings, TrainedKind
from rewardtrain.start import find_start
from rewardtrain.workplace import DATA, Workplace

log = logging.getLogger(__name__)


def train(kind: TrainedKind, settings: Settings) -> None:
    _check(kind, settings)
    workplace = Workplace(settings.output)
    rows, held_out_rows = _split(settings)
    three_valued = settings.classes == 3 or has_neutral(rows + held_out_rows)
    start = find_start(kind, settings, three_valued)
    longest = min(settings.max_length or start.folder.max_length, start.folder.max_length)
    maker = ExampleMaker(Renderer(start.folder.tokenizer, start.spec, longest), settings, three_valued)
    examples, used = maker.make(rows, settings.data, settings.flip_labels)
    held_out, validated = maker.make(held_out_rows, settings.validation_data or settings.data)
    if not examples:
        raise SetupError(f"{settings.data} has no row to train on: {used}, and {len(held_out_rows)} held out")
    log.info("training on %s", used)
    log.info("validating on %s", validated)

    arguments = training_arguments(settings, workplace)
    device, is_main = arguments.device, arguments.process_index == 0
    if settings.bf16 is None:
        settings = settings.model_copy(update={"bf16": choose_dtype("auto", device) == torch.bfloat16})
    with arguments.main_process_first(local=False):
        identity = {"kind": kind, "number of processes": arguments.world_size, DATA: _digest(examples)}
        identity |= settings.model_dump(mode="json", exclude=MECHANICAL)
        workplace.claim(identity, has_rich_chats=lambda: not all(row.is_plain for row in rows))
    allocator.keep_freed_memory()
    set_seed(settings.seed)
    try:
        frozen = settings.freeze_backbone
        trainee = (
            frozen_head(start, settings, device, examples + held_out)
            if frozen
            else whole_model(start, settings, device)
        )
        trainer = RewardTrainer(trainee.objective, arguments, settings, workplace, examples, held_out)
        trainer.train(str(state) if (state := workplace.last_state()) else None)
        trainee.gather()
    except BaseException:
        if is_main:
            workplace.tidy()
        raise
    trainer.accelerator.end_training()
    if is_main:
        with workplace.publishing() as folder:
            trainee.save(folder)
            write_card(
                folder, kind, settings, {"Trained on": used, "Validated on": validated}, trainer.state.log_history
            )
        log.info("saved; serve it with: rewardserve serve %s", settings.output)


def _check(kind: TrainedKind, settings: Settings) -> None:
    given: dict[str, Any] = settings.model_dump(exclude_defaults=True)
    for other, names in ONLY_FOR.items():
        if other != kind and (misplaced := [name for name in names if name in given]):
            raise SetupError(f"--{misplaced[0].replace('_', '-')} is for a {other}, and not for a {kind}")
    if settings.freeze_backbone and (settings.lora_rank or settings.lm_weight):
        raise SetupError("--lora-rank and --lm-weight change the backbone, so it cannot be frozen")


def _split(settings: Settings) -> tuple[list[Row], list[Row]]:
    rows = read_rows(settings.data, settings)
    if settings.validation_data:
        held_out = read_rows(settings.validation_data, settings.model_copy(update={"split": None}))
    else:
        held_out = [row for row in rows if is_held_out(row, settings.validation)]
    unseen = {row.question for row in held_out}
    return [row for row in rows if row.question not in unseen], held_out


def _digest(examples: list[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for array in (example.targets, example.margins, *(item.ids for item in example.items)):
            digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()
