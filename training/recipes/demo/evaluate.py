"""How often each head of a running `rewardserve serve demo` prefers a right answer to a spoiled one.

python training/recipes/demo/evaluate.py DATA URL

The questions are those that training held out.
"""

import sys
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import NamedTuple

from faults import Spoiled, Spoiler
from questions import Question, read_questions

from rewardserve.client import Client
from rewardtrain.evaluation.intervals import interval

QUESTIONS = {"word problems": 200, "facts": 80, "sums": 40, "brief sums": 20}
HEADS = ("demo-bt", "demo-orm", "demo-prm")


class Pair(NamedTuple):
    question: Question
    spoiled: Spoiled


def held_out_pairs(data: Path) -> list[Pair]:
    random = Random(1)
    held_out = [question for question in read_questions(data, random) if question.is_held_out]
    pairs = []
    for source, count in QUESTIONS.items():
        questions = [question for question in held_out if question.source == source]
        spoiler = Spoiler(questions, random)
        for question in random.sample(questions, count):
            ways = [spoiler.another_answer, spoiler.broken_off, spoiler.repeating]
            if question.has_arithmetic:
                ways += [spoiler.another_step, spoiler.changed_number]
            pairs += [Pair(question, spoil(question)) for spoil in ways]
    return [pair for pair in pairs if pair.spoiled.steps != pair.question.steps]


def wins_of(client: Client, head: str, pairs: list[Pair]) -> list[bool]:
    """A tie is no win."""
    items = [
        {"prompt": question.prompt, "completions": ["\n".join(question.steps), "\n".join(spoiled.steps)]}
        for question, spoiled in pairs
    ]
    scores = client.score_items(items, model=head, step_separator="\n").numbers()
    return [right > spoiled for right, spoiled in zip(scores[::2], scores[1::2], strict=True)]


def main(data: str, url: str) -> None:
    pairs = held_out_pairs(Path(data))
    with Client(url) as client:
        wins = {head: wins_of(client, head, pairs) for head in HEADS}
    wins["The longer answer"] = [len(str(question.steps)) > len(str(spoiled.steps)) for question, spoiled in pairs]
    by_fault = defaultdict(list)
    for number, pair in enumerate(pairs):
        by_fault[pair.spoiled.fault].append(number)
    by_fault["all"] = list(range(len(pairs)))
    print("| Fault | Pairs |", *(f"{name} |" for name in wins))
    for fault, numbers in by_fault.items():
        shares = [sum(won[number] for number in numbers) / len(numbers) for won in wins.values()]
        print(f"| {fault} | {len(numbers):,} |", *(f"{share:.1%} |" for share in shares))
    for head in HEADS:
        low, high = interval((pair.question.subject, won) for pair, won in zip(pairs, wins[head], strict=True))
        print(f"{head}, all: {low:.1%} to {high:.1%} is the 95% interval")


if __name__ == "__main__":
    main(*sys.argv[1:])
