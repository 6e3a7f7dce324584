"""Rows with a label for each step."""

import re
from typing import Any

from rewardserve.data.columns import Values, first_of

_PRM800K_RATINGS = {-1: "wrong", 0: "neutral", 1: "correct"}


def first_wrong_step(values: Values) -> Values:
    """ProcessBench's and BIG-Bench Mistake's. The steps after the first wrong one were not judged."""
    steps, given = values["steps"], first_of(values, ("label", "mistake_index"))
    if isinstance(given, bool) or not -1 <= (wrong := -1 if given is None else int(given)) < len(steps):
        raise ValueError(f"label: should be the first wrong step, from 0 to {len(steps) - 1}, or -1")
    labels = [True if wrong < 0 or n < wrong else False if n == wrong else None for n in range(len(steps))]
    right = values.get("final_answer_correct", values["answer"] == values["target"] if "target" in values else None)
    subset = values.get("subset") or re.sub(r"-?\d+$", "", str(values.get("id", ""))) or None
    fields = {"completions": [{"steps": steps}], "labels": [labels], "first_wrong": wrong, "subset": subset}
    return fields | ({} if right is None else {"label": [right]})


def labelled_steps(values: Values) -> Values:
    return {"completions": [{"steps": values["completions"]}], "labels": [values["labels"]]}


def prm800k(values: Values) -> Values:
    """One completion for each rated step, after the steps that its labeller had chosen so far."""
    completions = []
    labels: list[Any] = []
    path: list[str] = []
    for step in values["label"]["steps"]:
        candidates, index = list(step.get("completions") or []), step.get("chosen_completion")
        if human := step.get("human_completion"):  # A labeller's own step is a right one.
            candidates.append({"text": human["text"] if isinstance(human, dict) else human, "rating": 1})
            index = -1 if index is None else index
        for candidate in candidates:
            if candidate.get("rating") is not None:
                completions.append({"steps": [*path, candidate["text"]]})
                labels.append([*[None] * len(path), _PRM800K_RATINGS[candidate["rating"]]])
        if index is None:
            break
        path.append(candidates[index]["text"])
    return {"prompt": values["question"]["problem"], "completions": completions, "labels": labels}
