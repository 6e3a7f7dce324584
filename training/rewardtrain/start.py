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
        if not self.earlier:
            return
        layers = [module for module in self.earlier.load_head(model).modules() if isinstance(module, nn.Linear)]
        try:
            [layer] = layers
            weights = layer.state_dict()
            if self.spec.kind == "bt" and getattr(head, "bias", None) is None:
                weights.pop("bias", None)  # It cancels in a pair's difference.
            head.load_state_dict(weights)
        except (ValueError, RuntimeError):
            raise SetupError(f"the head of {self.folder.source} is not one plain layer, so it cannot go on") from None


def find_start(kind: TrainedKind, settings: Settings, three_valued: bool) -> Start:
    folder = Folder(settings.model)
    if not holds_reward_model(folder):
        return Start(folder, _new_spec(folder, kind, settings, three_valued))

    earlier = _read_earlier(folder, kind, settings)
    if earlier.spec.kind != kind or earlier.spec.objectives != tuple(settings.objectives):
        log.info("%s is of another kind, or has other objectives, so the %s gets a new head", settings.model, kind)
        spec = _new_spec(earlier.folder, kind, settings, three_valued)
        return Start(earlier.folder, spec, held_out=earlier.held_out)

    if settings.classes not in (None, len(earlier.spec.classes)):
        raise SetupError(f"{settings.model} has {len(earlier.spec.classes)} classes, and its head is kept")
    log.info("keeping the head of %s", settings.model)
    fields = earlier.spec.model_dump(include=set(Spec.model_fields))
    spec = Spec(**fields | _objective_fields(settings))
    return Start(earlier.folder, spec, earlier, earlier.held_out)


def _read_earlier(folder: Folder, kind: TrainedKind, settings: Settings) -> Checkpoint:
    architecture = folder.read_json("config.json").get("architectures", [""])[0]
    # A model with one number for each token is an orm or a critic, and its files do not say which.
    is_ambiguous = architecture.endswith("ForTokenClassification") and folder.config.num_labels == 1
    step_marker = settings.step_marker if kind == "prm" else None
    options = ModelOptions(step_marker=step_marker, kind="orm" if is_ambiguous else None)
    return read_checkpoint(settings.model, options)


def _new_spec(folder: Folder, kind: TrainedKind, settings: Settings, three_valued: bool) -> Spec:
    if kind == "prm":
        step_marker = "\n" if settings.step_marker is None else settings.step_marker
        return make_spec(folder, kind, step_marker=step_marker, classes=_step_classes(settings, three_valued))
    if kind == "bt":
        return make_spec(folder, kind, pad_token_id=_pad_token_id(folder), **_objective_fields(settings))
    return make_spec(folder, kind)


def _step_classes(settings: Settings, three_valued: bool) -> tuple[str, ...]:
    if settings.classes == 3 or (settings.classes is None and three_valued):
        return "wrong", "neutral", "correct"
    return "wrong", "correct"


def _objective_fields(settings: Settings) -> dict[str, Any]:
    return {"objectives": tuple(settings.objectives), "objective_weights": tuple(settings.objectives.values())}


def _pad_token_id(base: Folder) -> int | None:
    """transformers needs one to score a batch, and never reads a final run of it. So we read where it does."""
    configured = getattr(base.config.get_text_config(), "pad_token_id", None)
    for token in (configured, base.tokenizer.pad_token_id, base.tokenizer.eos_token_id):
        if token is not None and token >= 0:
            return int(token)
    return None
