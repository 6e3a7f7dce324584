"""What rewardtrain writes: a stock transformers folder, or a head alone, and rewardserve.json."""

import re
from pathlib import Path
from typing import Literal

from safetensors.torch import save_file
from torch import nn

from rewardserve.config import Recipe, Strict, validated
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import Checkpoint
from rewardserve.model.files import Folder, read_tensors
from rewardserve.model.formats.adapter import Adapted
from rewardserve.model.heads import linear
from rewardserve.model.spec import Spec

SPEC_FILE = "rewardserve.json"
HEAD_FILE = "head.safetensors"
CARD_FILE = "README.md"


class FrozenBackbone(Strict):
    source: str
    revision: str | None = None
    fingerprint: str


class Manifest(Spec):
    format_version: Literal[1]
    backbone: FrozenBackbone | None = None
    adapter: str | None = None
    """The folder of a LoRA adapter that lies between the backbone and the head, relative to this one."""


def read(folder: Folder, stated: Recipe, moved_to: str | None) -> Checkpoint:
    manifest = _read_manifest(folder)
    for name in Recipe.model_fields:
        recorded = getattr(manifest, name, None)
        if getattr(stated, name) not in (None, recorded):
            raise SetupError(f"{folder.source} was trained with {name} {recorded!r}, and that cannot be changed")
    if manifest.backbone is None:
        return Checkpoint(manifest, folder, family="rewardtrain", held_out=_held_out(folder))
    backbone = _find_backbone(folder, manifest.backbone, moved_to)
    if manifest.adapter:
        adapter = (folder.path / manifest.adapter).resolve()
        if not adapter.is_dir():
            raise SetupError(f"{folder.source} needs the adapter in {adapter}; copy the two together")
        backbone = Adapted(Folder(str(adapter)), backbone)
    head_file = folder.path / HEAD_FILE
    return Checkpoint(
        manifest, backbone, lambda _: _read_head(head_file), head_file, family="rewardtrain", held_out=_held_out(folder)
    )


def _read_manifest(folder: Folder) -> Manifest:
    file = folder.path / SPEC_FILE
    fields = folder.read_json(SPEC_FILE)
    version = fields.get("format_version", 1)
    if version != 1:
        raise SetupError(f"{file} has format version {version}, which needs a newer rewardserve")
    return validated(Manifest, fields, file)


def _find_backbone(folder: Folder, frozen: FrozenBackbone, moved_to: str | None) -> Folder:
    advice = "set this reward's `backbone` to where the one that it was trained on is"
    try:
        backbone = Folder(moved_to) if moved_to else Folder(frozen.source, frozen.revision)
    except SetupError as error:
        raise SetupError(f"the backbone of {folder.source} is missing; {advice}: {error}") from None
    if backbone.fingerprint != frozen.fingerprint:
        raise SetupError(f"{backbone.source} has other weights than {folder.source} was trained on; {advice}")
    return backbone


def _held_out(folder: Folder) -> float | None:
    """From the settings that the model card lists. A model that was trained further also has a line of its own."""
    file = folder.path / CARD_FILE
    if not file.is_file():
        return None
    card = file.read_text("utf-8", "replace")
    if re.search("^validation_data = ", card, re.MULTILINE):
        return 0
    shares = re.findall(r"^(?:validation|held_out_before) = (0(?:\.\d+)?|\d(?:\.\d+)?e-\d+)$", card, re.MULTILINE)
    return min(map(float, shares), default=None)


def _read_head(file: Path) -> nn.Module:
    weights = read_tensors(file)
    if set(weights) not in ({"weight"}, {"weight", "bias"}):
        raise SetupError(f"cannot load {file}: it should hold a weight, and perhaps a bias")
    return linear(**weights)


def write_spec(path: Path, spec: Spec, backbone: FrozenBackbone | None = None, adapter: str | None = None) -> None:
    manifest = Manifest(format_version=1, backbone=backbone, adapter=adapter, **spec.model_dump())
    (path / SPEC_FILE).write_text(manifest.model_dump_json(indent=2, exclude_defaults=True) + "\n", "utf-8")


def write_head(path: Path, spec: Spec, head: nn.Module, backbone: Folder, adapter: str | None = None) -> None:
    source = backbone.source if backbone.revision else str(backbone.path)
    save_file(head.state_dict(), path / HEAD_FILE)
    frozen = FrozenBackbone(source=source, revision=backbone.revision, fingerprint=backbone.fingerprint)
    write_spec(path, spec, frozen, adapter)
