"""What the three judges share: their settings, their prompts, and the two places where a judge can run."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

from pydantic import Field, model_validator

from rewardserve.config import ModelOptions, ScoreOptions
from rewardserve.data.sample import Sample, as_turns, spelt_out
from rewardserve.engine.protocol import ModelSource
from rewardserve.errors import ItemError
from rewardserve.model.arrays import Floats
from rewardserve.rewards.derived import Derived
from rewardserve.rewards.protocol import Reward, RewardSettings, Score, Scores

_PLACEHOLDER = re.compile(r"\{(prompt|reference|completion|a|b)\}")
_OUR_MARKUP = re.compile(r"verdict|<\s*/?\s*(prompt|reference|completion|answer-[ab]|\w+-turn)", re.IGNORECASE)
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

    async def ask(self, questions: Sequence[Question]) -> Scores:
        """Each score's `outputs` is [1, labels]: logits, of which the highest is the verdict."""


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
        mark = ""
        if any(_OUR_MARKUP.search(text) for turns in shown.values() for _, text in turns):
            mark = "-" + hashlib.sha256(ascii(shown).encode()).hexdigest()[:16]
        return Question(_PLACEHOLDER.sub(lambda found: _section(found[1], shown, mark), self.template), mark)


class LocalJudge:
    """Its verdict is the likeliest of the labels as the next token, so there is nothing to parse."""

    def __init__(self, model: Reward, labels: Sequence[str]) -> None:
        self._model, self._labels, self.fingerprint = model, labels, model.fingerprint

    async def ask(self, questions: Sequence[Question]) -> Scores:
        samples = [Sample(question.for_one_token(self._labels), "") for question in questions]
        return await self._model.score(samples, ScoreOptions(on_error="null"))


class SingleJudging(Derived):
    """One question for each completion."""

    def __init__(self, name: str, settings: JudgeSettings, judge: Judge, read: Callable[[Floats], float]) -> None:
        super().__init__(name, settings, [judge.fingerprint])
        self._question, self._judge, self._read = settings.question, judge, read

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> Scores:
        questions = [self._question(sample, completion=sample) for sample in samples]
        return read_verdicts(await self._judge.ask(questions), self._read)


def read_verdicts(asked: Scores, read: Callable[[Floats], float]) -> Scores:
    """`read` makes a value of the labels' logits."""

    def verdict(item: Score | ItemError) -> Score | ItemError:
        return item if isinstance(item, ItemError) or item.outputs is None else Score(read(item.outputs[0]))

    return replace(asked, items=list(map(verdict, asked.items)))


def _section(name: str, shown: Mapping[str, Turns], mark: str) -> str:
    if (turns := shown.get(name)) is None:
        return ""
    texts = [text if len(turns) == 1 else _tagged(f"{role}-turn{mark}", text) for role, text in turns]
    return _tagged(_TAGS.get(name, name) + mark, "\n".join(texts))


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
