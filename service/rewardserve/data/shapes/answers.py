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
    if not (fields := only_answer(values)):
        raise ValueError("its answer is null")
    rating, grade = number(values, *RATINGS), first_of(values, GRADES)
    if (word := str(grade).strip().lower().replace(" ", "_").removesuffix(".0")) in _GOOD | _BAD:
        return fields | {"lone": True, "label": [word in _GOOD], "ratings": None if rating is None else [rating]}
    if rating is None and grade is not None:
        raise ValueError("label: should be true or false; for a rating, give --columns rating=label")
    if rating is None and values.keys().isdisjoint(GRADES):
        rating = number(values, *SCORES)
    return fields | {"lone": True, "ratings": [rating]}


def only_answer(values: Values) -> Values:
    if (answer := next((values[name] for name in ANSWERS if values.get(name) is not None), None)) is None:
        return split_whole(values) or {}
    prompt = helpsteer_prompt(values) if "helpfulness" in values else prompt_of(values)
    return {"prompt": prompt, "completions": [as_messages(answer)]}


def helpsteer_prompt(values: Values) -> Any:
    """HelpSteer 2 writes a conversation as one text, with a mark before each turn but the first."""
    if not isinstance(prompt := prompt_of(values), str) or len(pieces := _HELPSTEER_TURN.split(prompt)) == 1:
        return prompt
    turns = zip(["user", *pieces[1::2]], pieces[::2], strict=True)
    return [{"role": who.lower(), "content": said} for who, said in turns]


def group(values: Values) -> Values:
    """Ratings, ranks (the lowest is best) or pairs. UltraFeedback has its ratings inside its completions."""
    completions = values["completions"]
    if all(isinstance(each, dict) and "response" in each for each in completions):
        return _ultrafeedback(completions)
    fields = {"completions": list(map(as_messages, completions))}
    if (pairs := values.get("pairs")) is not None:
        return fields | {"pairs": pairs}
    if (ranks := values.get("ranks")) is not None:
        return fields | {"ratings": [rank and -rank for rank in ranks]}
    return fields | {"ratings": first_of(values, ("ratings", "scores")), "label": values.get("correct")}


def _ultrafeedback(completions: list[Values]) -> Values:
    """A rating is the mean of its aspects. Some overall scores of its first release are known to be wrong."""
    aspects = list(map(_aspects, completions))
    totals = [number(each, "fine-grained_score", "overall_score") for each in completions]
    return {
        "completions": [each["response"] for each in completions],
        "ratings": [fmean(own.values()) if own else total for own, total in zip(aspects, totals, strict=True)],
        "attributes": {name: [own.get(name) for own in aspects] for name in set().union(*aspects)},
    }


def _aspects(completion: Values) -> dict[str, float]:
    given = (completion.get("annotations") or {}).items()
    ratings = {column_key(name): str((aspect or {}).get("Rating")) for name, aspect in given}
    return {name: float(rating) for name, rating in ratings.items() if rating.isdecimal()}


def graded_solutions(values: Values) -> Values:
    graded = [each for each in values.values() if isinstance(each, dict) and "is_correct" in each]
    if not graded:
        raise ValueError("it has no column of solution and is_correct")
    solutions, right = ([each[name] for each in graded] for name in ("solution", "is_correct"))
    return {"completions": solutions, "label": right, "reference": values["ground_truth"]}


def is_gsm8k(values: Values) -> bool:
    return isinstance(values["answer"], str) and bool(re.search(r"####\s*-?[\d,]+\s*\Z", values["answer"]))


def gsm8k(values: Values) -> Values:
    """The solution, and a wrong one: the same with another number for the result of its last line."""
    if not is_gsm8k(values):
        raise ValueError("answer: should end in #### and a whole number")
    work, _, result = values["answer"].rstrip().rpartition("####")
    result = result.strip()
    number = int(result.replace(",", ""))
    other = str(number + random.Random(work).choice([-1, 1, 2, 10]) * max(1, abs(number) // 20))
    earlier, newline, last = work.rstrip().rpartition("\n")
    last = re.sub(rf"(?<![\d.,])({re.escape(result)}|{number})(?![.,]?\d)", other, last)
    wrong = f"{earlier}{newline}{last}\n#### {other}"
    return {"completions": [values["answer"], wrong], "label": [True, False], "reference": result}


def number(values: Values, *names: str) -> float | None:
    """From the first of these columns that is filled."""
    if (name := next((name for name in names if not is_blank(values.get(name))), None)) is None:
        return None
    try:
        return float(values[name])
    except (ValueError, TypeError):
        raise ValueError(f"{name}: should be a number, as in 3.5, or empty; it is {values[name]!r:.40}") from None
