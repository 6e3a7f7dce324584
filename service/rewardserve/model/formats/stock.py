"""transformers' own sequence and token classifiers, which is also what TRL's trainers write."""

from typing import Any

from rewardserve.config import Kind, Recipe, validated
from rewardserve.errors import SetupError
from rewardserve.model.checkpoint import Checkpoint
from rewardserve.model.files import Folder
from rewardserve.model.formats.labels import classes_by_name, label_names
from rewardserve.model.formats.own_code import refuse_own_code
from rewardserve.model.spec import Spec

_TRL_PRM = {"kind": "prm", "classes": ("wrong", "correct"), "step_marker": "\n", "rendering": "plain"}


def read(folder: Folder, stated: Recipe) -> Checkpoint:
    refuse_own_code(folder)
    facts = facts_of(stated)
    name = folder.architecture
    labels = folder.config.num_labels
    if name.endswith("ForSequenceClassification"):
        facts.setdefault("kind", "bt")
        if labels not in (1, 2) or facts["kind"] != "bt":
            raise SetupError(f"{folder.source} has {labels} label(s); a sequence classifier is a bt with one or two")
        if labels == 2:
            facts |= {"labels": label_names(folder), "classes": stated.classes or classes_by_name(folder)}
    elif not name.endswith("ForTokenClassification"):
        raise SetupError(
            f"{folder.source} is a {name}, which has no reward head that is known here. If it is a reward model, "
            "name its --family, or state --kind and --head or --head-tokens. If it is a plain language model, train a "
            f"head: rewardtrain bt --model {folder.source} --data FILE --output DIR"
        )
    elif labels == 1:
        if stated.kind not in ("orm", "value"):
            raise SetupError(f"{folder.source} has one label a token; say what it is with --kind orm or --kind value")
    elif labels == 2 and stated.kind in (None, "prm"):
        facts = _TRL_PRM | _named_classes(folder) | facts
    elif labels == 3 and stated.kind == "prm" and stated.classes and stated.step_marker is not None:
        facts = {"rendering": "plain"} | facts
    else:
        raise SetupError(
            f"{folder.source} has {labels} labels a token, so it can only be a prm of two or three classes. For "
            "three, state --kind prm, --classes in label order (such as wrong,neutral,correct) and --step-marker"
        )
    return Checkpoint(make_spec(folder, **facts), folder)


def facts_of(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(include=set(Recipe.model_fields), exclude_none=True)


def make_spec(folder: Folder, kind: Kind, **stated: Any) -> Spec:
    """What is not `stated` follows TRL's reward and PRM trainers, and for an encoder, cross-encoders."""
    tokenizer = folder.tokenizer
    rendering = stated.setdefault("rendering", _usual_rendering(folder, kind))
    if rendering in ("chat", "turns") and not tokenizer.chat_template:
        raise SetupError(f"{folder.source} has no chat template to render with")
    if rendering == "completion" and not folder.is_encoder:
        raise SetupError(f"{folder.source} is a decoder; to score a completion alone, render plain with no prompt")
    adds_bos = folder.tokenizer_adds_bos
    if rendering == "plain" and kind == "prm":
        stated.setdefault("add_bos", tokenizer.bos_token_id is not None)
    elif rendering == "plain":
        stated.setdefault("add_bos", adds_bos)
    elif rendering == "chat" and adds_bos and folder.config.model_type.startswith("gemma"):
        # Gemma does not work without its BOS, and some reward models' templates leave that to the tokenizer.
        template_writes_bos = any(name in str(tokenizer.chat_template) for name in ("bos_token", "<bos>"))
        stated.setdefault("add_bos", not template_writes_bos)
    if kind == "bt":
        stated.setdefault("pad_token_id", getattr(folder.config.get_text_config(), "pad_token_id", None))
    return validated(Spec, {"kind": kind, **stated}, folder.source)


def _usual_rendering(folder: Folder, kind: Kind) -> str:
    if folder.tokenizer.chat_template:
        return "chat"
    if folder.is_encoder and kind != "prm":
        return "pair"
    return "plain"


def _named_classes(folder: Folder) -> dict[str, Any]:
    """TRL leaves its labels unnamed. Named ones give their order, or must be explained."""
    names = tuple(name.lower() for _, name in sorted((folder.config.id2label or {}).items()))
    if names == ("label_0", "label_1"):
        return {}
    return {"classes": names}
