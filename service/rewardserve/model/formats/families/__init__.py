"""One module for each family of checkpoints that is no stock classifier. Each defines `FAMILY`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rewardserve.errors import SetupError
from rewardserve.model.files import Folder
from rewardserve.plugins import load_plugin, plugin_names


@dataclass(frozen=True)
class Family:
    recognises: Callable[[Folder], object] = lambda _: False
    recipe: dict[str, Any] = field(default_factory=dict)
    """Keys of `config.Recipe` and of `Spec`. What a user states wins."""
    read: Callable[[Folder], dict[str, Any]] = lambda _: {}
    """More of the recipe, from the checkpoint's own files."""
    head: Callable[[Folder], nn.Module] | None = None
    """For a head that a recipe cannot state."""
    adapt: Callable[[Folder], Folder] = lambda folder: folder
    """For a backbone whose files are not in a stock model's layout."""
    knows_code: bool = False
    """Whether its makers ship code for the model, which this module stands in for."""


def find_family(folder: Folder, stated: str | None) -> tuple[str, Family] | None:
    names = plugin_names(__name__)
    if stated and stated not in names:
        raise SetupError(f"there is no family {stated!r}; choose from {', '.join(names)}")
    if stated:
        names = [stated]
    for name in names:
        family: Family = load_plugin(__name__, name).FAMILY
        if stated or family.recognises(folder):
            return name, family
    return None
