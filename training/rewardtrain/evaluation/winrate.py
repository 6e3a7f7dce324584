"""`rewardtrain winrate`: two systems' answers to the same prompts, judged by any reward."""

import unicodedata
from dataclasses import replace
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
from rewardtrain.evaluation.measures import Report, mean_or_none
from rewardtrain.logistic import fit_logistic

Match = tuple[Item, Item]
_Answers = dict[str, tuple[int, Item]]
"""A file's line and item for each prompt."""

_FIELDS = {*Item.model_fields} - {"completions"}


def read_matches(first: Path, second: Path, renamed: Renamed) -> list[Match]:
    """By prompt, in any order."""
    check_renamed(renamed, {*_FIELDS, *CONTEXT})
    ours = _answers(first, renamed)
    theirs = _with_our_keys(_answers(second, renamed), ours)
    _check_answered(ours, first, theirs, second)
    _check_answered(theirs, second, ours, first)
    matches = []
    for prompt, (_, our_item) in ours.items():
        _, their_item = theirs[prompt]
        matches.append((our_item, their_item))
    return matches


def _with_our_keys(theirs: _Answers, ours: _Answers) -> _Answers:
    """Two systems' files may save one prompt a little differently. One with no exact match takes a close one."""
    unmatched = {_loose_key(item): key for key, (_, item) in ours.items() if key not in theirs}
    matched = {}
    for key, (line, item) in theirs.items():
        if key not in ours:
            key = unmatched.pop(_loose_key(item), key)
        matched[key] = line, item
    return matched


def _loose_key(item: Item) -> str:
    """Without the prompt's tools, the spacing around it, and the way that its accents are encoded."""
    [sample] = item.samples()
    prompt = sample.prompt.strip() if isinstance(sample.prompt, str) else sample.prompt
    return unicodedata.normalize("NFC", prompt_key(replace(sample, prompt=prompt, tools=None)))


def _check_answered(answers: _Answers, file: Path, other_answers: _Answers, other_file: Path) -> None:
    lines = [line for prompt, (line, _) in answers.items() if prompt not in other_answers]
    if lines:
        raise SetupError(f"{file} line {lines[0]}: {other_file} has no answer to its prompt ({len(lines)} are so)")


def winrate(matches: list[Match], client: Client, options: dict[str, Any]) -> Report:
    """Of the first system. A tie counts half."""
    items = [_as_one_item(match) for match in matches]
    result = client.score_items(items, **options | {"on_error": "null", "details": True})
    judged = []
    flips = []
    for (ours, theirs), our_score, their_score, detail in zip(
        matches, result.scores[::2], result.scores[1::2], result.details[::2], strict=True
    ):
        if our_score is None or their_score is None:
            continue
        outcome = float(np.sign(our_score - their_score) + 1) / 2  # 1, 0.5 or 0.
        judged.append((outcome, _length(ours) - _length(theirs)))
        record = detail.get("record")
        if record:
            flips.append(record["flips"])
    if not judged:
        raise SetupError(f"no pair could be judged: {result.errors[0]['message']}")
    outcomes, length_leads = np.array(judged).T
    return {
        "model": result.model,
        "wins": int((outcomes == 1).sum()),
        "ties": int((outcomes == 0.5).sum()),
        "losses": int((outcomes == 0).sum()),
        "unjudged": len(matches) - len(judged),
        "win_rate": float(outcomes.mean()),
        "interval": interval(enumerate(outcomes)),
        "length_controlled": length_controlled(outcomes, length_leads),
        "flipped_with_order": mean_or_none(flips),
    }


def _as_one_item(match: Match) -> dict[str, Any]:
    ours, _ = match
    context = ours.model_dump(exclude={"completion"}, exclude_none=True)
    return context | {"completions": [item.model_dump(exclude_none=True)["completion"] for item in match]}


def length_controlled(outcomes: Any, length_leads: Any) -> float:
    """The rate at equal lengths, by a logistic fit on the squashed difference. AlpacaEval 2 adds prompt terms."""
    scale = length_leads.std() or np.abs(length_leads).max() or 1
    design = np.stack([np.ones_like(length_leads), np.tanh(length_leads / scale)], axis=1)
    intercept, _ = fit_logistic(design, outcomes)
    return float(sigmoid(intercept))


def _length(item: Item) -> int:
    return len(item.samples()[0].written)


def _answers(file: Path, renamed: Renamed) -> _Answers:
    answers: _Answers = {}
    for line, values, problem, _ in read_table(file, {"prompt", "completion", "instruction", "output"}, renamed):
        try:
            if problem:
                raise ValueError(problem)
            values = keyed(values, renamed)
            values = {"completion": values.get("output")} | values  # AlpacaEval's, beside an instruction.
            asked = prompt_of(values)
            if asked is not None:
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
