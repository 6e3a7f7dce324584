"""Rows whose answers are each rated or graded."""

import random
import re
from statistics import fmean
from typing import Any

from rewardserve.data.chats import as_messages
from rewardserve.data.columns import Values, first_of, is_blank, prompt_of, split_whole
from rewardserve.data.tables import column_key

ANSWERS = ("completion", "response", "output", "answer")
GRADES = ("label", "correct", "is_correct", "kto_tag")
RATINGS = ("rating", "helpfulness")
SCORES = ("score", "reward")
"""A reward may have written these, so they count only in a row that has no grade and no rating."""

_GOOD = {"true", "t", "1", "yes", "y", "on", "up", "thumbs_up", "good", "correct"}
_BAD = {"false", "f", "0", "-1", "no", "n", "off", "down", "thumbs_down", "bad", "incorrect", "wrong"}
_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")


def one_answer(values: Values) -> Values:
    """TRL's outcomes, thumbs, HelpSteer's ratings, and the like."""
    fields = only_answer(values)
    if not fields:
        raise ValueError("its answer is null")
    rating = number(values, *RATINGS)
    grade = first_of(values, GRADES)
    word = str(grade).strip().lower().replace(" ", "_").removesuffix(".0")
    if word in _GOOD | _BAD:
        ratings = None if rating is None else [rating]
        return fields | {"lone": True, "label": [word in _GOOD], "ratings": ratings}
    if rating is None and grade is not None:
        raise ValueError("label: should be true or false; for a rating, give --columns rating=label")
    if rating is None and values.keys().isdisjoint(GRADES):
        rating = number(values, *SCORES)
    return fields | {"lone": True, "ratings": [rating]}


def only_answer(values: Values) -> Values:
    answers = [values[name] for name in ANSWERS if values.get(name) is not None]
    if not answers:
        return split_whole(values) or {}
    prompt = helpsteer_prompt(values) if "helpfulness" in values else prompt_of(values)
    return {"prompt": prompt, "completions": [as_messages(answers[0])]}


def helpsteer_prompt(values: Values) -> Any:
    """HelpSteer 2 writes a conversation as one text, with a mark before each turn but the first."""
    prompt = prompt_of(values)
    if not isinstance(prompt, str):
        return prompt
    pieces = _HELPSTEER_TURN.split(prompt)
    if len(pieces) == 1:
        return prompt
    turns = zip(["user", *pieces[1::2]], pieces[::2], strict=True)
    return [{"role": who.lower(), "content": said} for who, said in turns]


def group(values: Values) -> Values:
    """Ratings, ranks (the lowest is best) or pairs. UltraFeedback has its ratings inside its completions."""
    completions = values["completions"]
    if all(isinstance(completion, dict) and "response" in completion for completion in completions):
        return _ultrafeedback(completions)
    fields = {"completions": list(map(as_messages, completions))}
    if values.get("pairs") is not None:
        return fields | {"pairs": values["pairs"]}
    if values.get("ranks") is not None:
        return fields | {"ratings": [-rank if rank else rank for rank in values["ranks"]]}
    return fields | {"ratings": first_of(values, ("ratings", "scores")), "label": values.get("correct")}


def _ultrafeedback(completions: list[Values]) -> Values:
    """A rating is the mean of its aspects. Some overall scores of its first release are known to be wrong."""
    all_aspects = [_aspects(completion) for completion in completions]
    totals = [number(completion, "fine-grained_score", "overall_score") for completion in completions]
    ratings = []
    for aspects, total in zip(all_aspects, totals, strict=True):
        rating = fmean(aspects.values()) if aspects else total
        ratings.append(rating)
    attributes = {}
    for name in set().union(*all_aspects):
        attributes[name] = [aspects.get(name) for aspects in all_aspects]
    responses = [completion["response"] for completion in completions]
    return {"completions": responses, "ratings": ratings, "attributes": attributes}


def _aspects(completion: Values) -> dict[str, float]:
    annotations = completion.get("annotations") or {}
    ratings = {column_key(name): str((aspect or {}).get("Rating")) for name, aspect in annotations.items()}
    return {name: float(rating) for name, rating in ratings.items() if rating.isdecimal()}


def graded_solutions(values: Values) -> Values:
    graded = [cell for cell in values.values() if isinstance(cell, dict) and "is_correct" in cell]
    if not graded:
        raise ValueError("it has no column of solution and is_correct")
    solutions = [cell["solution"] for cell in graded]
    right = [cell["is_correct"] for cell in graded]
    return {"completions": solutions, "label": right, "reference": values["ground_truth"]}


def is_gsm8k(values: Values) -> bool:
    return isinstance(values["answer"], str) and bool(re.search(r"####\s*-?[\d,]+\s*\Z", values["answer"]))


def gsm8k(values: Values) -> Values:
    """The solution, and a wrong one: the same with another number for the result of its last line."""
    if not is_gsm8k(values):
        raise ValueError("answer: should end in #### and a whole number")
    work, _, result = values["answer"].rstrip().rpartition("####")
    result = result.strip()
    right_number = int(result.replace(",", ""))
    unit = max(1, abs(right_number) // 20)
    wrong_number = str(right_number + random.Random(work).choice([-1, 1, 2, 10]) * unit)
    earlier, newline, last = work.rstrip().rpartition("\n")
    last = re.sub(rf"(?<![\d.,])({re.escape(result)}|{right_number})(?![.,]?\d)", wrong_number, last)
    wrong = f"{earlier}{newline}{last}\n#### {wrong_number}"
    return {"completions": [values["answer"], wrong], "label": [True, False], "reference": result}


def number(values: Values, *names: str) -> float | None:
    """From the first of these columns that is filled."""
    name = next((name for name in names if not is_blank(values.get(name))), None)
    if name is None:
        return None
    try:
        return float(values[name])
    except (ValueError, TypeError):
        raise ValueError(f"{name}: should be a number, as in 3.5, or empty; it is {values[name]!r:.40}") from None
