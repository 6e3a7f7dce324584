"""What a judge is asked. A judged text stays text: it cannot close a tag of the question's, or end a turn."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rewardserve.data.forms import PLAINEST, Chat, rewritten
from rewardserve.data.inline import CLOSE, OPEN, as_json, spelt_out, with_reasoning_inline, with_tools
from rewardserve.data.messages import Turn
from rewardserve.data.sample import Sample, as_turns, valid_text
from rewardserve.errors import BadReference, TooLong
from rewardserve.rewards.judges.settings import JudgeSettings, listed

_MAX_CHARACTERS = 4_000_000
_OUR_TAGS = re.compile(r"<\s*+/?\s*+(prompt|reference|completion|answer-[ab]|\w++-turn)")
_TAGS = {"a": "answer-A", "b": "answer-B"}
_BRACKETED = re.compile(r"<[^<>\n]{2,80}>|\[[^\]\n]{2,80}\]")
# An endpoint's tokenizer makes control tokens of these, wherever they stand.
_CONTROL_TOKEN = r"<[|｜][^\s<>]{1,40}>|<[^\s<>]{1,40}\|>|</?(?:start|end)_of_turn>|\[/?INST\]"
_MATCHES_NOTHING = "(?!)"
_DEFUSED = str.maketrans("<>[]", "()()")

Turns = list[tuple[str, str]]
"""Each turn's role and text."""


@dataclass(frozen=True, slots=True)
class Question:
    messages: list[Turn]
    pieces: list[str]
    """The last message's text: the template's and the caller's in turn."""
    mark: str
    """A suffix for our tags and the word Verdict. If a judged text has those, it is a hash that no text can foresee."""
    judged: list[str]


class QuestionWriter:
    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self._pieces = re.split(rf"\{{(prompt|reference|{'|'.join(settings.judged)})\}}", settings.template)
        self._markers = _markers_pattern(settings, self._pieces[::2])

    def write(self, sample: Sample, **judged: Sample) -> Question:
        prompt = sample.shown(as_turns(sample.prompt, "user"))
        replies = {name: entrant.shown(entrant.replies) for name, entrant in judged.items()}
        if self._settings.send == "conversation":
            return self._conversation(Chat(prompt + replies["completion"], sample.tools, 0))
        sides = {"prompt": with_tools(prompt, sample.tools), **replies}
        shown = {name: _roles_and_texts(turns) for name, turns in sides.items()}
        reference = sample.reference
        if reference not in (None, ""):
            reference_text = reference if isinstance(reference, str) else as_json(reference)
            shown["reference"] = [("", reference_text)]
        elif self._settings.send != "tagged" and "reference" in self._pieces[1::2]:
            raise BadReference("the judge's template shows a reference, and it has none")
        texts = _checked(text for turns in shown.values() for _, text in turns)
        mark = ""
        if any(map(_spells_our_markup, texts)):
            mark = "-" + hashlib.sha256(ascii(shown).encode()).hexdigest()[:16]
        pieces = list(self._pieces)
        pieces[1::2] = [self._section(name, shown, mark) for name in pieces[1::2]]
        pieces[-1] += self._instruction(mark)
        messages = self._after_system([{"role": "user", "content": "".join(pieces)}])
        return Question(messages, pieces, mark, texts)

    def _conversation(self, chat: Chat) -> Question:
        """As user and assistant turns, since a guard's template shows no others."""
        chat = chat._replace(turns=list(map(with_reasoning_inline, chat.turns)))
        turns = rewritten(chat, PLAINEST._replace(instructions="one system turn")).turns
        texts = _checked(turn["content"] for turn in turns)
        messages = [{"role": turn["role"], "content": self._defused(turn["content"])} for turn in turns]
        return Question(self._after_system(messages), [], "", texts)

    def _after_system(self, messages: list[Turn]) -> list[Turn]:
        system = self._settings.system
        if system is None:
            return messages
        return [{"role": "system", "content": system}, *messages]

    def _section(self, name: str, shown: Mapping[str, Turns], mark: str) -> str:
        turns = shown.get(name)
        if turns is None:
            return ""
        if len(turns) == 1:
            [(_, text)] = turns
            body = self._defused(text)
        else:
            body = "\n".join(_tagged(f"{role}-turn{mark}", self._defused(text)) for role, text in turns)
        if self._settings.send != "tagged":
            return body
        return _tagged(_TAGS.get(name, name) + mark, body)

    def _defused(self, text: str) -> str:
        return self._markers.sub(lambda marker: marker[0].translate(_DEFUSED), text)

    def _instruction(self, mark: str) -> str:
        settings = self._settings
        if settings.send != "tagged" or settings.pattern:
            return ""
        if settings.answers_at_once:
            return f"\n\nReply with only {listed(list(settings.labels))}."
        lines = listed([f'"Verdict{mark}: {label}"' for label in settings.labels])
        return f"\n\nEnd your reply with the line {lines}."


def _markers_pattern(settings: JudgeSettings, template_pieces: list[str]) -> re.Pattern[str]:
    """Matches the markup that a judged text must not contain, however it is spaced."""
    markers = list(settings.markers)
    if settings.send == "conversation":  # A chat template may hide what stands before a closing think tag.
        markers += [OPEN, CLOSE]
    elif settings.send != "tagged":
        markers += _delimiters(template_pieces)
    if settings.pattern:  # The judge cannot quote a verdict that it never sees.
        examples = settings.pattern.finditer(f"{settings.system}\n{settings.template}")
        markers += [example[0] for example in examples if _BRACKETED.search(example[0])]
    patterns = []
    for marker in markers:
        words_and_signs = re.findall(r"\w+|\S", marker)
        patterns.append(r"\s*+".join(map(re.escape, words_and_signs)))
    if settings.url:
        patterns.append(_CONTROL_TOKEN)
    return re.compile("|".join(patterns) or _MATCHES_NOTHING, re.IGNORECASE)


def _delimiters(pieces: list[str]) -> list[str]:
    """The bracketed tags on the template's lines next to each placeholder."""
    before = [piece.rstrip().rpartition("\n")[2] for piece in pieces[:-1]]
    after = [piece.lstrip().partition("\n")[0] for piece in pieces[1:]]
    tags = [tag for line in before + after for tag in _BRACKETED.findall(line)]
    return [tag for tag in tags if not tag.startswith("<|")]


def _roles_and_texts(turns: list[Turn]) -> Turns:
    return [(turn["role"], spelt_out(turn)) for turn in turns]


def _checked(unchecked: Iterable[str]) -> list[str]:
    texts = list(map(valid_text, unchecked))
    size = sum(map(len, texts))
    if size > _MAX_CHARACTERS:
        raise TooLong(f"it has {size} characters, and the limit is {_MAX_CHARACTERS}")
    return texts


def _spells_our_markup(text: str) -> bool:
    lowered = text.casefold().replace("ı", "i")  # Several times quicker than a pattern that ignores case.
    return "verdict" in lowered or bool(_OUR_TAGS.search(lowered))


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
