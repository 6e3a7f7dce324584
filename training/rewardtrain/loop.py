"""The one training loop, on transformers' Trainer."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from rewardserve.errors import SetupError
from rewardserve.model.device import finds_gpu
from rewardtrain.course import Course
from rewardtrain.models import Trainee
from rewardtrain.objective import MEANS
from rewardtrain.passes import Passes
from rewardtrain.plan import steps_of
from rewardtrain.run_folder import RunFolder
from rewardtrain.settings import Settings

_LOGS_PER_RUN = 50
_VALIDATIONS_PER_RUN = 5
_VALIDATED_AT_ONCE = 64
# The other processes wait while the first renders the rows.
_DDP_TIMEOUT_SECONDS = 4 * 3600


def training_arguments(settings: Settings, run_folder: RunFolder) -> TrainingArguments:
    """Under torchrun or accelerate, this also joins the other processes."""
    on_cpu = settings.cpu or not finds_gpu(way_out="--cpu")
    arguments = TrainingArguments(
        output_dir=str(run_folder.folder),
        use_cpu=on_cpu,
        learning_rate=_learning_rate(settings),
        weight_decay=settings.weight_decay,
        seed=settings.seed,
        logging_nan_inf_filter=False,
        save_steps=settings.save_steps,
        save_total_limit=2,
        report_to=list(settings.report_to),
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        ddp_timeout=_DDP_TIMEOUT_SECONDS,
        fsdp=settings.fsdp or None,  # type: ignore[arg-type]
        fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"} if settings.fsdp else None,
    )
    if settings.fsdp and (arguments.world_size == 1 or settings.freeze_backbone or settings.lora_rank):
        raise SetupError("--fsdp is for a full fine-tune under torchrun")
    if arguments.n_gpu > 1:
        raise SetupError("there are several GPUs: use torchrun, or choose one with CUDA_VISIBLE_DEVICES")
    return arguments


def _learning_rate(settings: Settings) -> float:
    if settings.lr:
        return settings.lr
    if settings.freeze_backbone:
        return 1e-3
    if settings.lora_rank:
        return 1e-4
    return 1e-5


class RewardTrainer(Trainer):
    """Trainer's own sampler would pad the last batch with repeats, and weigh passes alike. This one follows a plan."""

    def __init__(
        self, trainee: Trainee, course: Course, arguments: TrainingArguments, settings: Settings, run_folder: RunFolder
    ) -> None:
        self._steps = steps_of(course.trained, settings.batch_size, settings.epochs, settings.seed)
        held_out_count = len(course.sizes) - course.trained
        held_out = steps_of(held_out_count, _VALIDATED_AT_ONCE * arguments.world_size, epochs=1, seed=0)
        self._held_out = [course.trained + step for step in held_out]
        self._epochs = settings.epochs
        self._run_folder = run_folder
        self._tally = torch.zeros(len(MEANS), 2, device=arguments.device)

        step_count = len(self._steps)
        arguments.max_steps = step_count
        arguments.warmup_steps = int(settings.warmup * step_count)
        arguments.logging_steps = math.ceil(step_count / _LOGS_PER_RUN)
        validation_steps = math.ceil(step_count / _VALIDATIONS_PER_RUN) if held_out else None
        super().__init__(trainee.objective, arguments, callbacks=[_Schedule(run_folder, validation_steps)])
        if settings.fsdp and not self.is_fsdp_enabled:
            raise SetupError("--fsdp needs GPUs")
        self._passes = Passes(course, trainee.pass_tokens, trainee.layers, self.accelerator, settings.fsdp)

    def get_train_dataloader(self) -> DataLoader[Any]:
        numbers: Any = range(len(self._steps))
        return DataLoader(numbers, collate_fn=lambda batch: {"step": batch[0]})

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        tally = self._passes.learn(model, self._steps[inputs["step"]])
        self._tally += tally
        loss, terms = tally[MEANS.index("loss")]
        return torch.div(loss, terms.clamp(min=1))

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        tally = torch.zeros_like(self._tally)
        for step in self._held_out:
            tally += self._passes.measure(self.model, step)
        metrics = {f"eval_{name}": mean for name, mean in self._means(tally).items()}
        self.log(metrics)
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
        with self._run_folder.writing(RuntimeError, CheckpointException):  # As torch reports a full disk.
            super()._save_checkpoint(*arguments, **options)

    def _means(self, tally: Tensor) -> dict[str, float]:
        totals = self.accelerator.reduce(tally, "sum").tolist()
        means = {name: total / count for name, (total, count) in zip(MEANS, totals, strict=True) if count}
        if "chosen" in means and "rejected" in means:
            means["margin"] = means["chosen"] - means["rejected"]
        return means


class _Schedule(TrainerCallback):
    def __init__(self, run_folder: RunFolder, validation_steps: int | None) -> None:
        self._run_folder = run_folder
        self._validation_steps = validation_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_last = state.global_step == state.max_steps
        if is_last:
            control.should_log = True
            control.should_save = False  # The checkpoint itself comes next.
        if self._validation_steps:
            control.should_evaluate = is_last or state.global_step % self._validation_steps == 0

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():  # Each process writes a part of the state.
            torch.distributed.barrier()
        if state.is_world_process_zero:
            self._run_folder.mark_whole(state.global_step)
