"""What a run starts from: a backbone, the way its input is rendered, and perhaps a head."""

import logging
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from rewardserve.config import ModelOptions
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import Checkpoint
from rewardserve.model.files import Folder
from rewardserve.model.formats import holds_reward_model, read_checkpoint
from rewardserve.model.formats.stock import make_spec
from rewardserve.model.spec import Spec
from rewardtrain.settings import Settings, TrainedKind

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    folder: Folder
    spec: Spec
    earlier: Checkpoint | None = None
    """The reward model whose head is kept."""
    held_out: float | None = None
    """If rewardtrain made the model, the share of prompts that it has never seen."""

    def keep_head(self, model: PreTrainedModel, head: nn.Module) -> None:
        """Copies a head that lies outside the backbone's own weights."""
        if self.earlier:
            old = [module for module in self.earlier.load_head(model).modules() if isinstance(module, nn.Linear)]
            try:
                [layer] = old
                weights = layer.state_dict()
                if self.spec.kind == "bt" and getattr(head, "bias", None) is None:
                    weights.pop("bias", None)  # It cancels in a pair's difference.
                head.load_state_dict(weights)
            except (ValueError, RuntimeError):
                raise SetupError(
                    f"the head of {self.folder.source} is not one plain layer, so it cannot go on"
                ) from None


def find_start(kind: TrainedKind, settings: Settings, three_valued: bool) -> Start:
    folder, held_out = Folder(settings.model), None
    objectives = {"objectives": tuple(settings.objectives), "objective_weights": tuple(settings.objectives.values())}
    classes = ("wrong", "neutral", "correct") if (settings.classes or 2 + three_valued) == 3 else ("wrong", "correct")
    if holds_reward_model(folder):
        # One number a token is an orm or a critic, and its files do not say which.
        stock = folder.read_json("config.json").get("architectures", [""])[0].endswith("ForTokenClassification")
        unnamed = stock and folder.config.num_labels == 1
        stated = ModelOptions(
            step_marker=settings.step_marker if kind == "prm" else None, kind="orm" if unnamed else None
        )
        earlier = read_checkpoint(settings.model, stated)
        held_out = earlier.held_out
        if (earlier.spec.kind, earlier.spec.objectives) == (kind, objectives["objectives"]):
            if settings.classes not in (None, len(earlier.spec.classes)):
                raise SetupError(f"{settings.model} has {len(earlier.spec.classes)} classes, and its head is kept")
            log.info("keeping the head of %s", settings.model)
            spec = Spec(**earlier.spec.model_dump(include=set(Spec.model_fields)) | objectives)
            return Start(earlier.folder, spec, earlier, held_out)
        log.info("%s is of another kind, or has other objectives, so the %s gets a new head", settings.model, kind)
        folder = earlier.folder
    facts: dict[str, Any] = {}
    if kind == "prm":
        facts = {"step_marker": "\n" if settings.step_marker is None else settings.step_marker, "classes": classes}
    elif kind == "bt":
        facts = {"pad_token_id": _pad_token_id(folder)} | objectives
    return Start(folder, make_spec(folder, kind, **facts), held_out=held_out)


def _pad_token_id(base: Folder) -> int | None:
    """transformers needs one to score a batch, and never reads a final run of it. So we read where it does."""
    ids = getattr(base.config.get_text_config(), "pad_token_id", None), base.tokenizer.pad_token_id
    known = [token for token in (*ids, base.tokenizer.eos_token_id) if token is not None and token >= 0]
    return known[0] if known else None
