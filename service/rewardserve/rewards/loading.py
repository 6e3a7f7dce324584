"""From a config to each reward's settings. Every table is checked before anything slow begins."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from typing import Any

from rewardserve.config import Config, RewardDefaults, RewardFlags, validated
from rewardserve.errors import SetupError
from rewardserve.rewards.protocol import RewardSettings

# Each type's module, which defines its `Settings`. They are imported when used, since some imports are slow.
_TYPES = {
    "model": "models.settings",
    **{name: f"rules.{name}" for name in ("exact", "format", "length", "math", "python", "tests")},
    **{name: f"judges.{name}" for name in ("pairwise", "rubric", "verifier")},
    **{name: f"combinations.{name}" for name in ("ensemble", "route", "sum")},
}


def read_settings(config: Config) -> dict[str, RewardSettings]:
    """In the config's order."""
    settings = {name: _settings(name, table, config.flags) for name, table in config.rewards.items()}
    defaults = [name for name in settings if settings[name].default]
    if len(defaults) > 1:
        raise SetupError(f"only one reward can be the default, not {' and '.join(defaults)}")
    _check_parts(settings)
    return settings


def read_again(config: Config, settings: Mapping[str, RewardSettings], name: str) -> RewardSettings:
    """One reward's table as it is now. The set of rewards, their types and the default stay as they were."""
    old = settings[name]
    new = _settings(name, config.table_now(name), config.flags)
    if (new.type, bool(new.source())) != (old.type, bool(old.source())):
        raise SetupError(f"rewards.{name} has another type now, or runs elsewhere; that takes a restart")
    new = new.model_copy(update={"default": old.default})
    _check_parts({**settings, name: new})
    return new


def _check_parts(settings: Mapping[str, RewardSettings]) -> None:
    for name, reward_settings in settings.items():
        unknown = [part for part in reward_settings.part_names() if part not in settings]
        if unknown:
            raise SetupError(f"rewards.{name}: there is no reward {unknown[0]!r} to be its part")
    parts_first(settings)


def parts_first(settings: Mapping[str, RewardSettings]) -> list[str]:
    """The rewards' names, each after those of its parts."""
    parts = {name: reward_settings.part_names() for name, reward_settings in settings.items()}
    try:
        return list(TopologicalSorter(parts).static_order())
    except CycleError as error:
        raise SetupError(f"rewards are parts of each other: {' -> '.join(error.args[1])}") from None


def _settings(name: str, table: dict[str, Any], flags: RewardFlags) -> RewardSettings:
    chosen = table.get("type", "model")
    types = sorted(_TYPES)
    if chosen not in types:
        raise SetupError(f"rewards.{name}.type: there is no {chosen!r}; choose from {', '.join(types)}")
    settings_class: type[RewardSettings] = import_module(f"{__package__}.{_TYPES[chosen]}").Settings
    applicable = RewardFlags if chosen == "model" else RewardDefaults
    shared = flags.model_dump(include=set(applicable.model_fields), exclude_unset=True)
    return validated(settings_class, shared | table, "settings", under=f"rewards.{name}")
