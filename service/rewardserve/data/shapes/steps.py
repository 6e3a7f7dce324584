"""Rows with a label for each step."""

import re
from typing import Any

from rewardserve.data.columns import Values, first_of

_PRM800K_RATINGS = {-1: "wrong", 0: "neutral", 1: "correct"}


def first_wrong_step(values: Values) -> Values:
    """ProcessBench's and BIG-Bench Mistake's. The steps after the first wrong one were not judged."""
    steps = values["steps"]
    label = first_of(values, ("label", "mistake_index"))
    first_wrong = -1 if label is None else int(label)
    if isinstance(label, bool) or not -1 <= first_wrong < len(steps):
        raise ValueError(f"label: should be the first wrong step, from 0 to {len(steps) - 1}, or -1")
    labels = [_step_label(place, first_wrong) for place in range(len(steps))]
    is_right = values.get("final_answer_correct")
    if "final_answer_correct" not in values and "target" in values:
        is_right = values["answer"] == values["target"]
    subset = values.get("subset") or re.sub(r"-?\d+$", "", str(values.get("id", ""))) or None
    fields = {"completions": [{"steps": steps}], "labels": [labels], "first_wrong": first_wrong, "subset": subset}
    if is_right is not None:
        fields["label"] = [is_right]
    return fields


def _step_label(place: int, first_wrong: int) -> bool | None:
    if first_wrong < 0 or place < first_wrong:
        return True
    if place == first_wrong:
        return False
    return None


def labelled_steps(values: Values) -> Values:
    return {"completions": [{"steps": values["completions"]}], "labels": [values["labels"]]}


def prm800k(values: Values) -> Values:
    """One completion for each rated step, after the steps that its labeller had chosen so far."""
    completions = []
    labels: list[Any] = []
    chosen_steps: list[str] = []
    for step in values["label"]["steps"]:
        candidates = list(step.get("completions") or [])
        chosen = step.get("chosen_completion")
        human = step.get("human_completion")
        if human:  # A labeller's own step is a right one.
            text = human["text"] if isinstance(human, dict) else human
            candidates.append({"text": text, "rating": 1})
            if chosen is None:
                chosen = -1
        unlabelled = [None] * len(chosen_steps)
        for candidate in candidates:
            if candidate.get("rating") is not None:
                completions.append({"steps": [*chosen_steps, candidate["text"]]})
                labels.append([*unlabelled, _PRM800K_RATINGS[candidate["rating"]]])
        if chosen is None:
            break
        chosen_steps.append(candidates[chosen]["text"])
    return {"prompt": values["question"]["problem"], "completions": completions, "labels": labels}
