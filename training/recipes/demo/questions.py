"""The questions that the demo learns from, each with a right answer in steps."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

# Short texts teach as much as long ones, in less time.
_LONGEST_PROBLEM = 460
_LONGEST_FACT = 220
_SUM_PROMPTS = ("What is {sum}?", "Compute {sum}.", "{sum} = ?", "How much is {sum}?")
_SUM_ANSWERS = ("{sum} = {result}", "{sum} = {result}.", "{sum} is {result}.", "The answer is {result}.")
_BRIEF_ANSWERS = ("{result}", "{result}", "{result}.", "It is {result}.")


@dataclass(frozen=True)
class Question:
    source: str
    subject: str
    """What it asks, however it is worded. The split goes by this."""
    prompt: str
    steps: tuple[str, ...]

    @property
    def is_held_out(self) -> bool:
        return zlib.crc32(self.subject.encode()) % 5 == 0

    @property
    def has_arithmetic(self) -> bool:
        return self.source != "facts" and any(character.isdigit() for character in "".join(self.steps))


def read_questions(data: Path, random: Random) -> list[Question]:
    return [
        *_word_problems(data, random),
        *_facts(data),
        *_sums("sums", _SUM_ANSWERS, random),
        *_sums("brief sums", _BRIEF_ANSWERS, random),
    ]


def _word_problems(data: Path, random: Random) -> Iterator[Question]:
    for row in _rows(data / "gsm8k/train.jsonl"):
        solution, _, result = row["answer"].partition("\n#### ")
        steps = re.sub("<<.*?>>", "", solution).splitlines()
        if len(row["question"]) + sum(map(len, steps)) > _LONGEST_PROBLEM:
            continue
        if random.random() < 0.3:
            steps.append(f"The answer is {result}.")
        yield Question("word problems", row["question"], row["question"], tuple(steps))


def _facts(data: Path) -> Iterator[Question]:
    for row in _rows(data / "qa-feedback/dev_feedback.jsonl"):
        for answer in (row["gold"], row["prediction 1"]):
            sentences = re.split(r"(?<=[a-z0-9)]{2}\.) (?=[A-Z])", answer.strip())[:2]
            if sum(map(len, sentences)) > _LONGEST_FACT:
                sentences = sentences[:1]
            if len(sentences[0]) <= _LONGEST_FACT:
                yield Question("facts", row["question"], row["question"], tuple(sentences))


def _sums(source: str, answers: tuple[str, ...], random: Random) -> Iterator[Question]:
    for a, b in product(range(1, 13), repeat=2):
        for left, sign, right, result in ((a, "+", b, a + b), (a + b, "-", b, a), (a, "*", b, a * b)):
            subject = f"{min(left, right)} {sign} {max(left, right)}"
            for prompt in random.sample(_SUM_PROMPTS, 3):
                written = f"{left} {sign} {right}"
                answer = random.choice(answers).format(sum=written, result=result)
                if random.random() < 0.3:
                    answer = re.sub(r" ([-+*=]) ", r"\1", answer)
                    written = written.replace(" ", "")
                yield Question(source, subject, prompt.format(sum=written), (answer,))


def _rows(path: Path) -> list[Any]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
