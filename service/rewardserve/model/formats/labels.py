"""Which of a sequence classifier's two labels is the good one."""

import re

from rewardserve.errors import SetupError
from rewardserve.model.files import Folder

# The good one first. Yes and no, true and false, and 0 and 1 are not here: they answer a question that we do not know.
_OPPOSITES = {
    ("positive", "negative"),
    ("pos", "neg"),
    ("good", "bad"),
    ("correct", "incorrect"),
    ("correct", "wrong"),
    ("chosen", "rejected"),
    ("helpful", "unhelpful"),
    ("harmless", "harmful"),
    ("safe", "unsafe"),
    ("nontoxic", "toxic"),
    ("nottoxic", "toxic"),
    ("neutral", "toxic"),
}


def label_names(folder: Folder) -> list[str]:
    """The checkpoint's own: under an adapter, the base's belong to another head."""
    names = folder.settings.get("id2label") or {}
    return [str(names.get(str(label), f"LABEL_{label}")) for label in range(2)]


def classes_by_name(folder: Folder) -> tuple[str, str]:
    """In label order."""
    names = label_names(folder)
    first, second = (re.sub(r"[\W_]", "", name).lower() for name in names)
    if folder.settings.get("problem_type") not in (None, "single_label_classification"):
        problem = f"were trained apart, for {folder.settings['problem_type']}"
    elif (first, second) in _OPPOSITES:
        return "correct", "wrong"
    elif (second, first) in _OPPOSITES:
        return "wrong", "correct"
    else:
        problem = "do not tell which is the good one"
    raise SetupError(
        f"the labels of {folder.source}, {names[0]} and {names[1]}, {problem}; state --classes wrong,correct to "
        f"reward {names[1]}, or --classes correct,wrong to reward {names[0]}"
    )
