"""What each head should say of a question's right answer, and of spoiled ones."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np
from faults import Spoiled, Spoiler
from questions import Question

from rewardserve.data.sample import Sample, Steps
from rewardserve.model.files import Folder
from rewardserve.model.formats.stock import make_spec
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer


@dataclass(frozen=True)
class Reading:
    """What one head should say of one answer."""

    kind: str
    item: Rendered
    fault: str | None = None
    """None for the right answer."""


class Lessons:
    """Turns a question into readings of its right answer, and of spoiled ones."""

    def __init__(self, base: Folder, questions: list[Question], random: Random) -> None:
        self.specs = {
            "bt": make_spec(base, "bt", pad_token_id=base.tokenizer.pad_token_id),
            "orm": make_spec(base, "orm"),
            "prm": make_spec(base, "prm", step_marker="\n", classes=("wrong", "correct")),
        }
        self._renderers = {kind: Renderer(base.tokenizer, spec, base.max_length) for kind, spec in self.specs.items()}
        self._questions = questions
        self._random = random
        self._spoilers = {
            source: Spoiler([question for question in questions if question.source == source], random)
            for source in {question.source for question in questions}
        }

    def draw(self, counts: dict[str, int]) -> list[Question]:
        drawn = []
        for source, count in counts.items():
            drawn += self._random.sample([question for question in self._questions if question.source == source], count)
        self._random.shuffle(drawn)
        return drawn

    def readings(self, question: Question) -> list[Reading]:
        # Only with a prm's own marker between the steps do the three heads share their tokens.
        joiner = self._random.choice(["\n"] * 6 + ["\n\n", " "])
        has_steps = joiner == "\n"
        right = {kind: self._render(kind, question, question.steps, joiner) for kind in self.specs}
        readings = [Reading(kind, item) for kind, item in right.items() if has_steps or kind != "prm"]
        for spoiled, is_whole in self._spoil(question):
            tokens = _from_first_difference(self._render("orm", question, spoiled.steps, joiner), right["orm"])
            if is_whole:
                readings.append(Reading("bt", self._render("bt", question, spoiled.steps, joiner), spoiled.fault))
                readings.append(Reading("orm", tokens, spoiled.fault))
            steps = self._render("prm", question, spoiled.steps, joiner)
            step_end = steps.positions[[spoiled.wrong_step]]
            if has_steps:
                readings.append(Reading("prm", replace(steps, positions=step_end), spoiled.fault))
            in_the_step = tokens.positions[tokens.positions < step_end]
            if not is_whole and len(in_the_step):
                readings.append(Reading("orm", replace(tokens, positions=in_the_step), spoiled.fault))
        return readings

    def _spoil(self, question: Question) -> list[tuple[Spoiled, bool]]:
        """Each with whether it is read to its end. Reading only to the end of the wrong step costs far less."""
        spoiler = self._spoilers[question.source]
        chances = [(spoiler.broken_off, True, 0.5), (spoiler.repeating, True, 0.3)]
        if question.source == "facts":
            chances += [(spoiler.another_answer, True, 1)]
        else:
            chances += [(spoiler.another_answer, True, 0.35), (spoiler.another_step, False, 0.5)]
        if question.has_arithmetic:
            chances += [(spoiler.changed_number, is_whole, 1) for is_whole in (True, False, False)]
        drawn = [(spoil(question), is_whole) for spoil, is_whole, chance in chances if self._random.random() < chance]
        return [(spoiled, is_whole) for spoiled, is_whole in drawn if spoiled.steps != question.steps]

    def _render(self, kind: str, question: Question, steps: tuple[str, ...], joiner: str) -> Rendered:
        completion = Steps(steps=list(steps)) if kind == "prm" else joiner.join(steps)
        return self._renderers[kind].render(Sample(question.prompt, completion))


def _from_first_difference(spoiled: Rendered, right: Rendered) -> Rendered:
    """Until then, its tokens are those of a right answer."""
    shared = min(len(spoiled.ids), len(right.ids))
    first = np.flatnonzero(spoiled.ids[:shared] != right.ids[:shared])[0]
    return replace(spoiled, positions=spoiled.positions[spoiled.positions >= first])
