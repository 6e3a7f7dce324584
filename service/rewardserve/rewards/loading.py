"""From a config to each reward's settings. Every table is checked before anything slow begins."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from typing import Any

from rewardserve.config import Config, RewardDefaults, RewardFlags, validated
from rewardserve.errors import SetupError
from rewardserve.rewards.protocol import RewardSettings

# Each type's module, which defines its `Settings`. They are imported when used, since some are slow to.
_TYPES = {
    "model": "models.settings",
    **{name: f"rules.{name}" for name in ("exact", "format", "length", "math", "python", "tests")},
    **{name: f"judges.{name}" for name in ("pairwise", "rubric", "verifier")},
    **{name: f"combinations.{name}" for name in ("ensemble", "route", "sum")},
}


def read_settings(config: Config) -> dict[str, RewardSettings]:
    """In the config's order."""
    settings = {name: _settings(name, table, config.flags) for name, table in config.rewards.items()}
    if len(marked := [name for name, each in settings.items() if each.default]) > 1:
        raise SetupError(f"only one reward can be the default, not {' and '.join(marked)}")
    _check_parts(settings)
    return settings


def read_again(config: Config, settings: Mapping[str, RewardSettings], name: str) -> RewardSettings:
    """One reward's table as it is now. The set of rewards, their types and the default stay as they were."""
    old, new = settings[name], _settings(name, config.table_now(name), config.flags)
    if (new.type, bool(new.source())) != (old.type, bool(old.source())):
        raise SetupError(f"rewards.{name} has another type now, or runs elsewhere; that takes a restart")
    new = new.model_copy(update={"default": old.default})
    _check_parts({**settings, name: new})
    return new


def _check_parts(settings: Mapping[str, RewardSettings]) -> None:
    for name, each in settings.items():
        if unknown := [part for part in each.part_names() if part not in settings]:
            raise SetupError(f"rewards.{name}: there is no reward {unknown[0]!r} to be its part")
    parts_first(settings)


def parts_first(settings: Mapping[str, RewardSettings]) -> list[str]:
    try:
        return list(TopologicalSorter({name: each.part_names() for name, each in settings.items()}).static_order())
    except CycleError as error:
        raise SetupError(f"rewards are parts of each other: {' -> '.join(error.args[1])}") from None


def _settings(name: str, table: dict[str, Any], flags: RewardFlags) -> RewardSettings:
    chosen, types = table.get("type", "model"), sorted(_TYPES)
    if chosen not in types:
        raise SetupError(f"rewards.{name}.type: there is no {chosen!r}; choose from {', '.join(types)}")
    model: type[RewardSettings] = import_module(f"{__package__}.{_TYPES[chosen]}").Settings
    applicable = set((RewardFlags if chosen == "model" else RewardDefaults).model_fields)
    shared = flags.model_dump(include=applicable, exclude_unset=True)
    return validated(model, shared | table, "settings", under=f"rewards.{name}")
