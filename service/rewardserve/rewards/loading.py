"""From a config to a catalog. Every table is checked before anything slow begins."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rewardserve.config import Config, RewardDefaults, RewardFlags, validated
from rewardserve.errors import InvalidRequest, SetupError
from rewardserve.rewards.catalog import Catalog, Engines
from rewardserve.rewards.protocol import Reward, RewardSettings

if TYPE_CHECKING:
    from rewardserve.rewards.backbones import Backbones
    from rewardserve.rewards.models.reward import ModelReward

# Each type's module, which defines its `Settings`. They are imported when used, since some are slow to.
_TYPES = {
    "model": "models.settings",
    **{name: f"rules.{name}" for name in ("exact", "format", "length", "math", "python", "tests")},
    **{name: f"judges.{name}" for name in ("pairwise", "rubric", "verifier")},
    **{name: f"combinations.{name}" for name in ("ensemble", "sum")},
}


def read_settings(config: Config) -> dict[str, RewardSettings]:
    """In the config's order."""
    settings = {name: _settings(name, table, config.flags) for name, table in config.rewards.items()}
    if len(marked := [name for name, each in settings.items() if each.default]) > 1:
        raise SetupError(f"only one reward can be the default, not {' and '.join(marked)}")
    for name, each in settings.items():
        if unknown := [part for part in each.part_names() if part not in settings]:
            raise SetupError(f"rewards.{name}: there is no reward {unknown[0]!r} to be its part")
    return settings


def load_catalog(config: Config) -> Catalog:
    loader = _Loader(config)
    rewards, engines = loader.load()
    marked = [name for name, each in loader.settings.items() if each.default or len(rewards) == 1]
    ordered = {name: rewards[name] for name in loader.settings}
    return Catalog(ordered, next(iter(marked), None), engines, loader.reload, loader.release_memory)


def _settings(name: str, table: dict[str, Any], flags: RewardFlags) -> RewardSettings:
    chosen, types = table.get("type", "model"), sorted(_TYPES)
    if chosen not in types:
        raise SetupError(f"rewards.{name}.type: there is no {chosen!r}; choose from {', '.join(types)}")
    model: type[RewardSettings] = import_module(f"{__package__}.{_TYPES[chosen]}").Settings
    applicable = set((RewardFlags if chosen == "model" else RewardDefaults).model_fields)
    shared = flags.model_dump(include=applicable, exclude_unset=True)
    return validated(model, shared | table, "settings", under=f"rewards.{name}")


class _Loader:
    def __init__(self, config: Config) -> None:
        self.settings, self._options = read_settings(config), config.server
        try:
            graph = {name: each.part_names() for name, each in self.settings.items()}
            self._order = list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            raise SetupError(f"rewards are parts of each other: {' -> '.join(error.args[1])}") from None
        self._rewards: dict[str, Reward] = {}
        self._models: dict[str, ModelReward] = {}
        self._backbones: Backbones | None = None

    def load(self) -> tuple[Mapping[str, Reward], Engines]:
        models = self._load_models(self.settings)
        return self._adopt(models, self._built(models, set(self.settings)))

    def reload(self, name: str) -> tuple[Mapping[str, Reward], Engines]:
        """The models under a reward, those that share their backbones, and everything that is made of them."""
        engines = {self._models[each].engine for each in self._under(name) if each in self._models}
        if not engines:
            raise InvalidRequest(f"{name} has no weights to load")
        models = self._load_models(each for each, model in self._models.items() if model.engine in engines)
        for each, model in models.items():
            if model.kind != self._models[each].kind:
                raise SetupError(f"{each} is a {self._models[each].kind}, and its path now holds a {model.kind}")
            model.check_probes()
        return self._adopt(models, self._built(models, set(models)))

    def release_memory(self) -> None:
        if self._backbones:
            self._backbones.release_memory()

    def _under(self, name: str) -> set[str]:
        return {name}.union(*map(self._under, self.settings[name].part_names()))

    def _load_models(self, names: Iterable[str]) -> dict[str, "ModelReward"]:
        checkpoints = {}
        for name in names:
            with _about(name):
                if checkpoint := self.settings[name].checkpoint():
                    checkpoints[name] = checkpoint
        if not checkpoints:
            return {}
        from rewardserve.rewards.backbones import Backbones  # Late: a server of rules never imports torch.

        self._backbones = self._backbones or Backbones(self._options, self.settings)
        return self._backbones.load(checkpoints)

    def _built(self, models: Mapping[str, "ModelReward"], changed: set[str]) -> dict[str, Reward]:
        new: dict[str, Reward] = {}
        for name in self._order:
            parts = self.settings[name].part_names()
            if name in changed or new.keys() & parts:
                with _about(name):
                    built = {part: new.get(part) or self._rewards[part] for part in parts}
                    new[name] = self.settings[name].build(name, models.get(name), built)
        return new

    def _adopt(
        self, models: Mapping[str, "ModelReward"], rewards: Mapping[str, Reward]
    ) -> tuple[Mapping[str, Reward], Engines]:
        self._models |= models
        self._rewards |= rewards
        firsts = {model.engine: name for name, model in reversed(list(models.items()))}
        return rewards, {name: engine for engine, name in reversed(firsts.items())}


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"rewards.{name}: {error}") from None
