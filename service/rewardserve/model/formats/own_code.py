"""Checkpoints that bring code for their model. It is never run, and transformers would silently run its own instead."""

from importlib import import_module

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from rewardserve.errors import SetupError
from rewardserve.model.files import LANGUAGE_MODELS, Folder

# These came out with code that transformers has since taken in. Their configs, and all that is tuned from them, still
# point to it. For any other type, a file of transformers' own name is a copy that someone had a reason to change.
_TAKEN_IN = "dbrx deepseek_v2 deepseek_v3 eurobert falcon jamba nemotron_h phi phi3 phimoe stablelm".split()  # noqa: SIM905
_NOT_THE_MODEL = ("Tokenizer", "Processor", "FeatureExtractor")


def refuse_own_code(folder: Folder, head_is_known: bool = False) -> None:
    """`head_is_known` says that we stand in for what the checkpoint's reward class adds to a stock backbone."""
    targets = {
        auto_class: str(target)
        for auto_class, target in (folder.settings.get("auto_map") or {}).items()
        if not auto_class.endswith(_NOT_THE_MODEL) and not _is_taken_in(folder, str(target))
    }
    reward_class = [key for key, target in targets.items() if _is_reward_class(folder, target)]
    if head_is_known and reward_class:
        targets = {key: target for key, target in targets.items() if key not in (*reward_class, "AutoConfig")}
    if not targets:
        return
    auto_class = next((key for key in targets if key != "AutoConfig"), "AutoConfig")
    advice = "If that code changes nothing, serve a copy with no auto_map in its config.json"
    if reward_class and not head_is_known:
        advice += ". If it changes only the head, name its --family, or state --kind and --head"
    raise SetupError(
        f"{folder.source} maps {auto_class} to {targets[auto_class]} in its own code, which is never run. {advice}"
    )


def _is_taken_in(folder: Folder, target: str) -> bool:
    """A target is [repository--]module.Class."""
    _, _, in_repository = target.rpartition("--")
    module, _, name = in_repository.partition(".")
    model_type = folder.settings.get("model_type")
    if model_type not in _TAKEN_IN:
        return False
    maker = model_type.removesuffix("_v2").removesuffix("_v3")  # DeepSeek's files do not give the version.
    its_modules = (
        f"modeling_{maker}",
        f"modeling_{model_type}",
        f"configuration_{maker}",
        f"configuration_{model_type}",
    )
    its_classes = dir(import_module(f"transformers.models.{model_type}"))
    return module in its_modules and name.lower() in map(str.lower, its_classes)


def _is_reward_class(folder: Folder, target: str) -> bool:
    """Whether it is the class that was saved, and that is more than a backbone or a language model."""
    name = folder.architecture
    is_backbone = name.endswith(LANGUAGE_MODELS) or name in MODEL_MAPPING_NAMES.values()
    return target.rpartition(".")[2] == name and not is_backbone
