"""`rewardtrain winrate`: two systems' answers to the same prompts, judged by any reward."""

from pathlib import Path
from typing import Any

import numpy as np

from rewardserve.client import Client
from rewardserve.config import validated
from rewardserve.data.columns import CONTEXT, in_context, prompt_of
from rewardserve.data.item import Item
from rewardserve.data.sample import prompt_key
from rewardserve.data.tables import Renamed, check_renamed, keyed, read_table
from rewardserve.errors import SetupError
from rewardserve.model.arrays import sigmoid
from rewardtrain.evaluation.intervals import interval
from rewardtrain.evaluation.measures import Report
from rewardtrain.logistic import fit_logistic

Match = tuple[Item, Item]

_FIELDS = {*Item.model_fields} - {"completions"}


def read_matches(first: Path, second: Path, renamed: Renamed) -> list[Match]:
    """By prompt, in any order."""
    check_renamed(renamed, {*_FIELDS, *CONTEXT})
    ours, theirs = _answers(first, renamed), _answers(second, renamed)
    for own, other, file, other_file in ((ours, theirs, first, second), (theirs, ours, second, first)):
        if lines := [line for prompt, (line, _) in own.items() if prompt not in other]:
            raise SetupError(f"{file} line {lines[0]}: {other_file} has no answer to its prompt ({len(lines)} are so)")
    return [(item, theirs[prompt][1]) for prompt, (_, item) in ours.items()]


def winrate(matches: list[Match], client: Client, options: dict[str, Any]) -> Report:
    """Of the first system. A tie counts half."""
    items = [
        ours.model_dump(exclude={"completion"}, exclude_none=True)
        | {"completions": [each.model_dump(exclude_none=True)["completion"] for each in (ours, theirs)]}
        for ours, theirs in matches
    ]
    result = client.score_items(items, **options | {"on_error": "null", "details": True})
    judged = [
        (float(np.sign(ours - theirs) + 1) / 2, _length(match[0]) - _length(match[1]), detail.get("record"))
        for ours, theirs, detail, match in zip(
            result.scores[::2], result.scores[1::2], result.details[::2], matches, strict=True
        )
        if ours is not None and theirs is not None
    ]
    if not judged:
        raise SetupError(f"no pair could be judged: {result.errors[0]['message']}")
    outcomes, longer = np.array([entry[:2] for entry in judged]).T
    flips = [record["flips"] for *_, record in judged if record]
    return {
        "model": result.model,
        **{name: int((outcomes == value).sum()) for name, value in (("wins", 1), ("ties", 0.5), ("losses", 0))},
        "unjudged": len(matches) - len(judged),
        "win_rate": float(outcomes.mean()),
        "interval": interval(enumerate(outcomes)),
        "length_controlled": length_controlled(outcomes, longer),
        "flipped_with_order": float(np.mean(flips)) if flips else None,
    }


def length_controlled(outcomes: Any, longer: Any) -> float:
    """The rate at equal lengths, by a logistic fit on the squashed difference. AlpacaEval 2 adds prompt terms."""
    design = np.stack([np.ones_like(longer), np.tanh(longer / (longer.std() or np.abs(longer).max() or 1))], axis=1)
    return float(sigmoid(fit_logistic(design, outcomes)[0]))


def _length(item: Item) -> int:
    return len(item.samples()[0].written)


def _answers(file: Path, renamed: Renamed) -> dict[str, tuple[int, Item]]:
    answers: dict[str, tuple[int, Item]] = {}
    for line, values, problem, _ in read_table(file, {"prompt", "completion", "instruction", "output"}, renamed):
        try:
            if problem:
                raise ValueError(problem)
            values = keyed(values, renamed)
            values = {"completion": values.get("output")} | values  # AlpacaEval's, beside an instruction.
            if (asked := prompt_of(values)) is not None:
                values |= in_context(values, asked)
        except ValueError as error:
            raise SetupError(f"{file} line {line}: {error}") from None
        item = validated(Item, {name: values.get(name) for name in _FIELDS}, f"{file} line {line}")
        prompt = prompt_key(item.samples()[0])
        if prompt in answers:
            raise SetupError(f"{file} line {line}: its prompt is also on line {answers[prompt][0]}")
        answers[prompt] = line, item
    if not answers:
        raise SetupError(f"{file} has no rows")
    return answers
