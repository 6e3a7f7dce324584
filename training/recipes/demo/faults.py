"""The faults that the demo learns to see. Each is made by a rule, from a right answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from questions import Question

_NUMBER = re.compile(r"\d+")
_RESULT = re.compile(r"= ?\$?(\d+)")


@dataclass(frozen=True)
class Spoiled:
    fault: str
    steps: tuple[str, ...]
    wrong_step: int
    """The first one that is not the right answer's."""


@dataclass
class Spoiler:
    others: Sequence[Question]
    """Questions of the same source, so that style gives nothing away."""
    random: Random

    def another_answer(self, question: Question) -> Spoiled:
        return Spoiled("another question's answer", self._other(question).steps, 0)

    def broken_off(self, question: Question) -> Spoiled:
        """An answer of one word comes back as it is."""
        index = self.random.randrange(len(question.steps))
        words = list(re.finditer(r"\w+", question.steps[index]))
        if len(words) < 2:
            return Spoiled("breaks off", question.steps, index)
        last_kept = self.random.choice(words[:-1])
        return Spoiled("breaks off", (*question.steps[:index], question.steps[index][: last_kept.end()]), index)

    def repeating(self, question: Question) -> Spoiled:
        *earlier, last = question.steps
        if self.random.random() < 0.5:
            return Spoiled("repeats itself", (*question.steps, last), len(question.steps))
        phrase = last.split()[-self.random.randint(1, 4) :]
        looped = " ".join([last, *phrase * self.random.randint(2, 3)])
        return Spoiled("repeats itself", (*earlier, looped), len(earlier))

    def another_step(self, question: Question) -> Spoiled:
        index = self.random.randrange(len(question.steps))
        others = self._other(question).steps
        return _with_step("another problem's step", question, index, others[min(index, len(others) - 1)])

    def changed_number(self, question: Question) -> Spoiled:
        """Most often a result, and otherwise any number."""
        index = self.random.choice([n for n, step in enumerate(question.steps) if _NUMBER.search(step)])
        step = question.steps[index]
        numbers = [found.span() for found in _NUMBER.finditer(step)]
        results = [found.span(1) for found in _RESULT.finditer(step)] or numbers
        start, end = results[-1] if self.random.random() < 0.7 else self.random.choice(numbers)
        changed = step[:start] + self._near(step[start:end]) + step[end:]
        return _with_step("a changed number", question, index, changed)

    def _near(self, digits: str) -> str:
        """A round number stays round, or its look alone would give it away."""
        number = int(digits)
        unit = 1
        while number > 20 and number % (10 * unit) == 0:
            unit *= 10
        if number >= 30 * unit and self.random.random() < 0.5:
            unit *= 10
        candidates = [number + change * unit for change in (-4, -3, -2, -1, 1, 2, 3, 4)]
        return str(self.random.choice([candidate for candidate in candidates if candidate > 0]))

    def _other(self, question: Question) -> Question:
        """One whose answer is not right for this one by chance."""
        while True:
            other = self.random.choice(self.others)
            if other.subject != question.subject and _last_number(other) != (_last_number(question) or "none"):
                return other


def _with_step(fault: str, question: Question, index: int, step: str) -> Spoiled:
    return Spoiled(fault, (*question.steps[:index], step, *question.steps[index + 1 :]), index)


def _last_number(question: Question) -> str:
    return "".join(_NUMBER.findall(question.steps[-1])[-1:])
