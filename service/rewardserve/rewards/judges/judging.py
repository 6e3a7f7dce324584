"""What the three judges share: their settings, their prompts, and the two places where a judge can run."""

import asyncio
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

from pydantic import Field, model_validator

from rewardserve.config import ModelOptions, ScoreOptions
from rewardserve.data.inline import spelt_out
from rewardserve.data.sample import Sample, as_turns
from rewardserve.engine.protocol import ModelSource
from rewardserve.errors import ItemError, NoVerdict, TooLong
from rewardserve.model.arrays import Floats, softmax
from rewardserve.rewards.derived import Derived
from rewardserve.rewards.protocol import Reward, RewardSettings, Score, Scores

T = TypeVar("T")

LEAST_LABEL_SHARE = 0.05
"""Where the labels together are less likely than this, the judge meant to write something else."""
_MAX_CHARACTERS = 4_000_000
_LOCAL_CHARACTERS_AT_ONCE = 1_000_000
_PLACEHOLDER = re.compile(r"\{(prompt|reference|completion|a|b)\}")
_OUR_TAGS = re.compile(r"<\s*+/?\s*+(prompt|reference|completion|answer-[ab]|\w++-turn)")
_TAGS = {"a": "answer-A", "b": "answer-B"}

Turns = list[tuple[str, str]]
"""Each turn's role and text."""


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    mark: str
    """Follows our tags and the word Verdict. Where a judged text spells those, it is one that it cannot spell."""

    def for_one_token(self, labels: Sequence[str]) -> str:
        return f"{self.text}\n\nReply with only {listed(labels)}."


def listed(choices: Sequence[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


class Judge(Protocol):
    fingerprint: str

    async def ask(self, cases: Sequence[T], question: Callable[[T], Question]) -> Scores:
        """Each score's `outputs` is [1, labels]: logits, of which the highest is the verdict.

        A question is written only when its turn comes, since each repeats the whole prompt.
        """


class JudgeSettings(RewardSettings):
    labels: ClassVar[tuple[str, ...]]
    judged: ClassVar[tuple[str, ...]] = ("completion",)
    """The placeholders that a template must have."""

    template: str
    """What the judge is asked. How it must answer is added."""
    path: str | None = None
    """A language model to run here: a folder or a Hugging Face id."""
    max_length: int | None = Field(None, gt=0)
    url: str | None = Field(None, pattern="^https?://[^@]+$")
    """An OpenAI-compatible endpoint, up to and with /v1."""
    model: str | None = None
    api_key_env: str | None = None
    """The variable that holds the endpoint's key."""
    max_tokens: int = Field(1024, gt=0)
    extra_body: dict[str, Any] = Field(default_factory=dict)
    concurrency: int = Field(16, gt=0)
    timeout: float = Field(120, gt=0, le=86_400)
    """Seconds for one try."""
    deadline: float = Field(60, ge=0)
    """Seconds for which a failed call is tried again."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        places = {name: getattr(self, name) for name in ("url", "path", "function") if name in type(self).model_fields}
        if sum(map(bool, places.values())) != 1:
            raise ValueError(f"give one of {listed(list(places))}")
        if self.url and not self.model:
            raise ValueError("with url, model must name the endpoint's model")
        if lacking := [name for name in self.judged if f"{{{name}}}" not in self.template]:
            raise ValueError(f"template lacks {{{lacking[0]}}}")
        return self

    def source(self) -> ModelSource | None:
        if not self.path:
            return None
        return ModelSource(self.path, ModelOptions(max_length=self.max_length), choices=self.labels)

    def question(self, sample: Sample, **judged: Sample) -> Question:
        sides = {"prompt": as_turns(sample.prompt, "user")} | {name: each.replies for name, each in judged.items()}
        shown = {name: [(turn["role"], spelt_out(turn)) for turn in turns] for name, turns in sides.items()}
        if reference := _as_text(sample.reference):
            shown["reference"] = [("", reference)]
        texts, mark = [text for turns in shown.values() for _, text in turns], ""
        if (size := sum(map(len, texts))) > _MAX_CHARACTERS:
            raise TooLong(f"it has {size} characters, and the limit is {_MAX_CHARACTERS}")
        if any(map(_spells_our_markup, texts)):
            mark = "-" + hashlib.sha256(ascii(shown).encode()).hexdigest()[:16]
        return Question(_PLACEHOLDER.sub(lambda found: _section(found[1], shown, mark), self.template), mark)


class LocalJudge:
    """Its verdict is the likeliest of the labels as the next token, so there is nothing to parse."""

    def __init__(self, model: Reward, labels: Sequence[str]) -> None:
        self._model, self._labels, self.fingerprint = model, labels, model.fingerprint

    async def ask(self, cases: Sequence[T], question: Callable[[T], Question]) -> Scores:
        items: dict[int, Score | ItemError] = {}
        samples: dict[int, Sample] = {}
        size = input_tokens = computed_tokens = 0
        for index, case in enumerate(cases):
            try:
                samples[index] = Sample(question(case).for_one_token(self._labels), "")
                size += len(samples[index].prompt)
            except ItemError as error:
                items[index] = error.with_traceback(None)
                await asyncio.sleep(0)
            if size >= _LOCAL_CHARACTERS_AT_ONCE or index == len(cases) - 1:
                asked = await self._model.score(list(samples.values()), ScoreOptions(on_error="null"))
                items |= zip(samples, map(self._among_labels, asked.items), strict=True)
                input_tokens, computed_tokens = (
                    input_tokens + asked.input_tokens,
                    computed_tokens + asked.computed_tokens,
                )
                samples, size = {}, 0
        return Scores([items[index] for index in range(len(cases))], input_tokens, computed_tokens)

    def _among_labels(self, item: Score | ItemError) -> Score | ItemError:
        """After the labels' logits come those of the tokens that open reasoning."""
        if isinstance(item, ItemError) or item.outputs is None:
            return item
        if softmax(item.outputs)[0, : len(self._labels)].sum() < LEAST_LABEL_SHARE:
            return NoVerdict("the judge begins to reason, and gives no verdict at once")
        return replace(item, outputs=item.outputs[:, : len(self._labels)])


class SingleJudging(Derived):
    """One question for each completion."""

    def __init__(self, name: str, settings: JudgeSettings, judge: Judge, read: Callable[[Floats], float]) -> None:
        super().__init__(name, settings, [judge.fingerprint])
        self._question, self._judge, self._read = settings.question, judge, read

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> Scores:
        asked = await self._judge.ask(samples, lambda sample: self._question(sample, completion=sample))
        return read_verdicts(asked, self._read)


def read_verdicts(asked: Scores, read: Callable[[Floats], float]) -> Scores:
    """`read` makes a value of the labels' logits."""

    def verdict(item: Score | ItemError) -> Score | ItemError:
        return item if isinstance(item, ItemError) or item.outputs is None else Score(read(item.outputs[0]))

    return replace(asked, items=list(map(verdict, asked.items)))


def _spells_our_markup(text: str) -> bool:
    lowered = text.casefold().replace("ı", "i")  # Several times quicker than a pattern that ignores case.
    return "verdict" in lowered or bool(_OUR_TAGS.search(lowered))


def _section(name: str, shown: Mapping[str, Turns], mark: str) -> str:
    if (turns := shown.get(name)) is None:
        return ""
    texts = [text if len(turns) == 1 else _tagged(f"{role}-turn{mark}", text) for role, text in turns]
    return _tagged(_TAGS.get(name, name) + mark, "\n".join(texts))


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
