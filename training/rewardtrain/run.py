"""One training run, from settings to a checkpoint."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import TrainingArguments, set_seed

from rewardserve.engine import allocator
from rewardserve.errors import SetupError
from rewardserve.model.device import choose_dtype
from rewardserve.model.rendering.renderer import Renderer
from rewardtrain.card import write_card
from rewardtrain.course import Course, make_course
from rewardtrain.examples import ExampleMaker
from rewardtrain.loop import RewardTrainer, training_arguments
from rewardtrain.models import Trainee, frozen_head, whole_model
from rewardtrain.run_folder import DATA, RunFolder
from rewardtrain.settings import MECHANICAL, ONLY_FOR, RANKING, Settings, TrainedKind
from rewardtrain.split import read_split
from rewardtrain.start import Start, find_start

log = logging.getLogger(__name__)


def train(kind: TrainedKind, settings: Settings) -> RewardTrainer:
    """Under torchrun, keep the trainer until the process ends: freeing gloo's group can deadlock with its threads."""
    _check(kind, settings)
    run_folder = RunFolder(settings.output)
    arguments = training_arguments(settings, run_folder)
    is_main = arguments.process_index == 0
    if settings.bf16 is None:
        has_bf16 = choose_dtype("auto", arguments.device) == torch.bfloat16
        settings = settings.model_copy(update={"bf16": has_bf16})
    with run_folder.held() if is_main else nullcontext():
        if is_main:
            start, course = _prepare(kind, settings, run_folder, arguments.world_size)
            broadcast_object_list([course])
        else:
            [course] = broadcast_object_list([None])
            start = find_start(kind, settings, course.three_valued)
        try:
            trainee, trainer = _fit(start, course, settings, arguments, run_folder)
        except torch.OutOfMemoryError:
            raise SetupError(
                "the device ran out of memory; lower --pass-tokens, or use --gradient-checkpointing, and the same "
                "command goes on. A model whose weights are too large needs --lora-rank or --fsdp"
            ) from None
        if is_main:
            with run_folder.publishing() as folder:
                trainee.save(folder)
                write_card(folder, start, settings, course.accounts, trainer.state.log_history)
            log.info("saved; serve it with: rewardserve serve %s", settings.output)
    return trainer


def _check(kind: TrainedKind, settings: Settings) -> None:
    stated: dict[str, Any] = settings.model_dump(exclude_defaults=True)

    def refuse(names: Iterable[str], reason: str) -> None:
        for name in names:
            if name in stated:
                raise SetupError(f"--{name.replace('_', '-')} {reason}")

    for other, names in ONLY_FOR.items():
        if other != kind:
            refuse(names, f"is for a {other}, and not for a {kind}")
    if settings.freeze_backbone and (settings.lora_rank or settings.lm_weight):
        raise SetupError("--lora-rank and --lm-weight change the backbone, so it cannot be frozen")
    if settings.objectives:
        refuse((*RANKING, "flip_labels"), "is for preferences, and --objectives learns ratings")
    if settings.loss == "plackett-luce" and (settings.ties or settings.length_control):
        raise SetupError("--ties and --length-control are for --loss pairs")


def _prepare(kind: TrainedKind, settings: Settings, run_folder: RunFolder, processes: int) -> tuple[Start, Course]:
    """One process does this for all."""
    with run_folder.writing():
        split = read_split(settings, run_folder.rows_file, run_folder.is_of_first_release())
    three_valued = settings.classes == 3 or split.has_neutral
    start = find_start(kind, settings, three_valued)
    longest = min(settings.max_length or start.folder.max_length, start.folder.max_length)
    maker = ExampleMaker(Renderer(start.folder.tokenizer, start.spec, longest), settings, three_valued)
    with run_folder.writing():
        course = make_course(split, maker, run_folder.examples_file)
        run_folder.rows_file.unlink()
        identity = {"kind": kind, "number of processes": processes, DATA: course.digest}
        identity |= settings.model_dump(mode="json", exclude=MECHANICAL)
        run_folder.claim(identity, split.is_read_anew)
    log.info("training on %s", course.accounts["Trained on"])
    log.info("validating on %s", course.accounts["Validated on"])
    if settings.length_control:
        log.info("twice the length multiplies an answer's odds by %.2f, which is not learnt", 2**course.length_slope)
    return start, course


def _fit(
    start: Start, course: Course, settings: Settings, arguments: TrainingArguments, run_folder: RunFolder
) -> tuple[Trainee, RewardTrainer]:
    allocator.keep_freed_memory()
    set_seed(settings.seed)
    if settings.freeze_backbone:
        with run_folder.writing():
            trainee = frozen_head(start, settings, course, arguments)
    else:
        trainee = whole_model(start, settings, course, arguments)
    trainer = RewardTrainer(trainee, course, arguments, settings, run_folder)
    if arguments.process_index == 0:
        _check_room(trainee, settings, arguments, run_folder)
    last_state = run_folder.last_state()
    trainer.train(str(last_state) if last_state else None)
    trainee.gather()
    trainer.accelerator.end_training()
    return trainee, trainer


def _check_room(trainee: Trainee, settings: Settings, arguments: TrainingArguments, run_folder: RunFolder) -> None:
    """Its list of weights must not outlive it, or FSDP could not free the unsharded ones."""
    weights = list(trainee.objective.parameters())
    # A state has the weights as they are held, and AdamW's two moments. The checkpoint is float32.
    held = sum(weight.nbytes for weight in weights)
    moments = 2 * sum(weight.nbytes for weight in weights if weight.requires_grad)
    checkpoint = torch.float32.itemsize * sum(weight.numel() for weight in weights)
    states = (arguments.max_steps - 1) // settings.save_steps
    run_folder.check_room(checkpoint, held + moments, states)
