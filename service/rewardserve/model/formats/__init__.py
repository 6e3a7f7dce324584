"""Reading a checkpoint: our own format, a known family's, a recipe that the user states, or a stock classifier."""

from functools import partial
from typing import Any

from torch import nn

from rewardserve.config import ModelOptions
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import Checkpoint
from rewardserve.model.files import LANGUAGE_MODELS, Folder
from rewardserve.model.formats import adapter, native, stock
from rewardserve.model.formats.families import Family, find_family
from rewardserve.model.formats.own_code import refuse_own_code
from rewardserve.model.heads import saved_layers, token_logits


def read_checkpoint(path: str, stated: ModelOptions, backbone: str | None = None) -> Checkpoint:
    """`backbone` is where the model under a head or an adapter is, if not where the checkpoint says."""
    folder = Folder(path)
    if (folder.path / native.SPEC_FILE).exists():
        return native.read(folder, stated, backbone)
    if (folder.path / adapter.CONFIG_FILE).exists():
        folder = adapter.with_its_base(folder, backbone)
    facts = stock.facts_of(stated)
    own_head = stated.head or stated.head_tokens
    if own_head and not stated.family:
        return _follow(folder, "stated", Family(), facts)
    named_family = find_family(folder, stated.family)
    if named_family:
        name, family = named_family
        return _follow(folder, name, family, facts)
    return stock.read(folder, stated)


def holds_reward_model(folder: Folder) -> bool:
    """As against a language model, an encoder or some other classifier."""
    if any((folder.path / name).exists() for name in (native.SPEC_FILE, adapter.CONFIG_FILE)):
        return True
    if find_family(folder, None):
        return True
    if folder.architecture.endswith("ForSequenceClassification"):
        return folder.config.num_labels == 1
    if folder.architecture.endswith("ForTokenClassification"):
        return folder.config.num_labels in (1, 2)
    return False


def read_language_model(path: str, choices: tuple[str, ...]) -> Checkpoint:
    """A chat model as a judge, whose labels are the `choices`."""
    folder = Folder(path)
    refuse_own_code(folder)
    has_encoder = folder.architecture.endswith("ForConditionalGeneration") and folder.is_encoder
    if has_encoder or not folder.architecture.endswith(LANGUAGE_MODELS):
        raise SetupError(f"{path} is a {folder.architecture}, and a judge must be a causal language model")
    spec = stock.make_spec(folder, "bt", rendering="chat", choices=choices)
    return Checkpoint(spec, folder, partial(token_logits, folder, None), family="language-model")


def _follow(folder: Folder, name: str, family: Family, stated: dict[str, Any]) -> Checkpoint:
    if not family.knows_code:
        refuse_own_code(folder, head_is_known=True)
    folder = family.adapt(folder)
    facts: dict[str, Any] = {"pad_token_id": None} | family.recipe | family.read(folder) | stated
    layers = facts.pop("head", None)
    tokens = facts.pop("head_tokens", None)
    moments = facts.pop("moments", None)
    if "kind" not in facts:
        raise SetupError(f"{folder.source}: say what its head gives with --kind bt, orm, prm or value")
    if folder.is_encoder:
        raise SetupError(f"{folder.source} is an encoder, which is served only as a stock classifier")
    if layers and tokens:
        raise SetupError(f"{folder.source}: give head or head_tokens, not both")
    spec = stock.make_spec(folder, **facts)
    if tokens:
        return Checkpoint(spec, folder, partial(token_logits, folder, tokens), family=name)
    head = _saved_head(folder, family, layers)
    return Checkpoint(spec, folder, lambda _: head, family=name, moments=moments)


def _saved_head(folder: Folder, family: Family, layers: Any) -> nn.Module:
    """Layers that a recipe names win over the family's own head."""
    if layers or not family.head:
        return saved_layers(folder, layers)
    return family.head(folder)
