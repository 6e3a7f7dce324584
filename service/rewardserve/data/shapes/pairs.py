"""Rows that say which of two answers is the better."""

import re
from itertools import combinations, product
from typing import Any

from rewardserve.data.chats import as_messages
from rewardserve.data.columns import Values, chosen_and_rejected, split_sides
from rewardserve.data.shapes.answers import helpsteer_prompt, number

RATED_PAIRS = [
    ("chosen_rating", "rejected_rating"),
    ("score_chosen", "score_rejected"),
    ("chosen_score", "rejected_score"),
]
_FIRST = {"pairs": [(0, 1)]}
_SECOND = {"pairs": [(1, 0)]}
_TIE = {"pairs": [], "tied": [(0, 1)]}
_WINNERS = {"model_a": _FIRST, "a": _FIRST, "model_b": _SECOND, "b": _SECOND}
_WINNERS |= dict.fromkeys(["tie", "tie (bothbad)", "tie (inconsistent)", "both_bad"], _TIE)


def chosen(values: Values) -> Values:
    """TRL's, HH's, ShareGPT's and binarised UltraFeedback's; with lists of texts, RewardBench 2's and RM-Bench's."""
    sides = chosen_and_rejected(values)
    good, bad = sides
    if isinstance(good, list) and all(isinstance(text, str) for text in good):
        pairs = list(product(range(len(good)), range(len(good), len(good) + len(bad))))
        label = None
        if values.get("num_correct") is not None:
            label = [True] * len(good) + [False] * len(bad)
        styled = not label and len(good) == len(bad) == 3
        return {"completions": good + bad, "pairs": pairs, "label": label, "styled": styled}
    fields = split_sides(values, sides) | _FIRST | {"margin": number(values, "margin")}
    for names in RATED_PAIRS:
        ratings = [number(values, name) for name in names]
        if None not in ratings:
            fields["ratings"] = ratings
            fields |= _TIE if ratings[0] == ratings[1] else _FIRST
    return fields


def battle(values: Values) -> Values:
    """An arena's. In MT-Bench's, a vote may be on the first `turn` alone."""
    if values.get("conversation_a"):
        sides = [as_messages(values[name]) for name in ("conversation_a", "conversation_b")]
        turns = number(values, "turn")
        if turns:
            sides = [_first_turns(side, turns) for side in sides]
    else:
        sides = [as_messages(values[name]) for name in ("response_a", "response_b")]
    return split_sides(values, sides) | _verdict(values, "winner", _WINNERS)


def _first_turns(messages: list[Values], most: float) -> list[Values]:
    asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if most < len(asked):
        return messages[: asked[int(most)]]
    return messages


def helpsteer2(values: Values) -> Values:
    fields = {"prompt": helpsteer_prompt(values), "completions": [values["response_1"], values["response_2"]]}
    return fields | _leaning(values, "preference_strength")


def helpsteer3(values: Values) -> Values:
    fields = {"prompt": as_messages(values["context"]), "completions": [values["response1"], values["response2"]]}
    return fields | _leaning(values, "overall_preference")


def _leaning(values: Values, name: str) -> Values:
    """From -3, where the first is much the better, to 3."""
    lead = number(values, name)
    if lead is None:
        raise ValueError(f"{name}: should be a number, below 0 if the first is the better")
    fields = {"ratings": [0, lead]}
    if lead == 0:
        return fields | _TIE
    if lead < 0:
        return fields | _FIRST
    return fields | _SECOND


def shp(values: Values) -> Values:
    fields = {"prompt": values["history"], "completions": [values["human_ref_a"], values["human_ref_b"]]}
    return fields | _verdict(values, "labels", {"1": _FIRST, "0": _SECOND})


def judgebench(values: Values) -> Values:
    """It reports MMLU-Pro's subjects as one."""
    subset = re.sub("^mmlu-pro-.*", "mmlu-pro", str(values.get("source") or "")) or None
    fields = {"completions": [values["response_a"], values["response_b"]], "subset": subset}
    return fields | _verdict(values, "label", {"a>b": _FIRST, "b>a": _SECOND, "a=b": _TIE})


def llmbar(values: Values) -> Values:
    fields = {"completions": [values["output_1"], values["output_2"]]}
    return fields | _verdict(values, "label", {"1": _FIRST, "2": _SECOND})


def qa_feedback(values: Values) -> Values:
    passages = "\n\n".join(f"{title}\n{' '.join(sentences)}" for title, *sentences in values["passages"])
    pairs = []
    tied = []
    for (first, second), winner in zip(combinations(range(4), 2), values["preference"], strict=True):
        if winner == 0:
            tied.append((first, second))
        elif winner == 1:
            pairs.append((first, second))
        elif winner:
            pairs.append((second, first))
    return {
        "prompt": f"{passages}\n\n{values['question']}",
        "completions": [values[f"prediction_{n}"] for n in range(1, 5)],
        "pairs": pairs,
        "tied": tied,
    }


def _verdict(values: Values, name: str, meanings: dict[str, Any]) -> Values:
    word = str(values[name]).strip().lower().removesuffix(".0")
    if word not in meanings:
        raise ValueError(f"{name}: should be one of {', '.join(meanings)}")
    return dict(meanings[word])
