"""The one training loop, on transformers' Trainer."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from rewardserve.errors import SetupError
from rewardtrain.course import Course
from rewardtrain.models import Trainee
from rewardtrain.objective import MEANS
from rewardtrain.passes import Passes
from rewardtrain.plan import steps_of
from rewardtrain.run_folder import RunFolder
from rewardtrain.settings import Settings

_LOGS, _VALIDATIONS, _VALIDATED_AT_ONCE = 50, 5, 64
# The other processes wait while the first renders the rows.
_PATIENCE = 4 * 3600


def training_arguments(settings: Settings, run_folder: RunFolder) -> TrainingArguments:
    """Under torchrun or accelerate, this also joins the other processes."""
    on_cpu = settings.cpu or not torch.cuda.is_available()
    arguments = TrainingArguments(
        output_dir=str(run_folder.folder),
        use_cpu=on_cpu,
        learning_rate=settings.lr or (1e-3 if settings.freeze_backbone else 1e-4 if settings.lora_rank else 1e-5),
        weight_decay=settings.weight_decay,
        seed=settings.seed,
        logging_nan_inf_filter=False,
        save_steps=settings.save_steps,
        save_total_limit=2,
        report_to=list(settings.report_to),
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        ddp_timeout=_PATIENCE,
        fsdp=settings.fsdp or None,  # type: ignore[arg-type]
        fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"} if settings.fsdp else None,
    )
    if settings.fsdp and (arguments.world_size == 1 or settings.freeze_backbone or settings.lora_rank):
        raise SetupError("--fsdp is for a full fine-tune under torchrun")
    if arguments.n_gpu > 1:
        raise SetupError("there are several GPUs: use torchrun, or choose one with CUDA_VISIBLE_DEVICES")
    return arguments


class RewardTrainer(Trainer):
    """Trainer's own sampler would pad the last batch with repeats, and weigh passes alike. This one follows a plan."""

    def __init__(
        self, trainee: Trainee, course: Course, arguments: TrainingArguments, settings: Settings, run_folder: RunFolder
    ) -> None:
        self._steps = steps_of(course.trained, settings.batch_size, settings.epochs, settings.seed)
        held_out = steps_of(len(course.sizes) - course.trained, _VALIDATED_AT_ONCE * arguments.world_size, 1, 0)
        self._held_out = [course.trained + step for step in held_out]
        arguments.max_steps, arguments.warmup_steps = len(self._steps), int(settings.warmup * len(self._steps))
        arguments.logging_steps = math.ceil(len(self._steps) / _LOGS)
        self._epochs, self._workplace = settings.epochs, run_folder
        self._tally = torch.zeros(len(MEANS), 2, device=arguments.device)
        schedule = _Schedule(run_folder, math.ceil(len(self._steps) / _VALIDATIONS) if held_out else None)
        super().__init__(trainee.objective, arguments, callbacks=[schedule])
        if settings.fsdp and not self.is_fsdp_enabled:
            raise SetupError("--fsdp needs GPUs")
        self._passes = Passes(course, trainee.pass_tokens, trainee.layers, self.accelerator, settings.fsdp)

    def get_train_dataloader(self) -> DataLoader[Any]:
        numbers: Any = range(len(self._steps))
        return DataLoader(numbers, collate_fn=lambda batch: {"step": batch[0]})

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        self._tally += (tally := self._passes.learn(model, self._steps[inputs["step"]]))
        loss, terms = tally[MEANS.index("loss")]
        return torch.div(loss, terms.clamp(min=1))

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        tally = sum((self._passes.measure(self.model, step) for step in self._held_out), torch.zeros_like(self._tally))
        self.log(metrics := {f"eval_{name}": value for name, value in self._means(tally).items()})
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._means(self._tally)
            self._tally.zero_()
            if not math.isfinite(logs["loss"] + logs.get("grad_norm", 0)):
                raise SetupError("training diverged to NaN, so nothing is saved; try a lower --lr")
        share = self.state.epoch  # To Trainer, the whole plan is one epoch.
        self.state.epoch = (share or 0) * self._epochs
        super().log(logs, start_time)
        self.state.epoch = share

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with self._workplace.writing(RuntimeError, CheckpointException):  # As torch reports a full disk.
            super()._save_checkpoint(*arguments, **options)

    def _means(self, tally: Tensor) -> dict[str, float]:
        totals = self.accelerator.reduce(tally, "sum").tolist()
        means = {name: total / count for name, (total, count) in zip(MEANS, totals, strict=True) if count}
        return means | (
            {"margin": means["chosen"] - means["rejected"]} if {"chosen", "rejected"} <= means.keys() else {}
        )


class _Schedule(TrainerCallback):
    def __init__(self, run_folder: RunFolder, validation_steps: int | None) -> None:
        self._workplace, self._validation_steps = run_folder, validation_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        last = state.global_step == state.max_steps
        control.should_log |= last
        control.should_save &= not last  # The checkpoint itself comes next.
        if self._validation_steps:
            control.should_evaluate = last or not state.global_step % self._validation_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():  # Each process writes a part of the state.
            torch.distributed.barrier()
        if state.is_world_process_zero:
            self._workplace.mark_whole(state.global_step)
