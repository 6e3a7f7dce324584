"""Text in the policy's chat template, taken apart again so that a reward model can render it in its own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardserve.data.sample import Message, Prompt, Sample, common_start, valid_text
from rewardserve.errors import InvalidRequest, ItemError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# What chat templates are made of. In a prompt that fits no template that we know, they show a foreign one.
_MARKUP = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>|\[/?INST\]|<(start|end)_of_turn>|<\|turn>")
_USUAL_STOPS = ("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<end_of_turn>", "<eos>", "</s>")
_EMPTY_REASONING = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_TEXT, _DATE = "\ue000", "\ue001"
_ANCHOR_CHARACTERS, _ANCHOR_TRIES = 16, 1000


class _Frame(NamedTuple):
    """What a template writes around its turns."""

    before_user: re.Pattern[str]
    """With the template's default system message, if it has one. That is the policy's, and is not passed on."""
    around_system: re.Pattern[str] | None
    after_user: str
    after_assistant: str
    before_response: str
    header_end: str
    """What only the last turn's header has, unless that is an opened <think>, which belongs to the response."""
    end_of_turn: str


class Policy:
    def __init__(
        self, tokenizer: "TokenizersBackend | None", stop_ids: Sequence[int] = (), assumed: bool = False
    ) -> None:
        """`assumed` is for a tokenizer that the user has not said is the policy's."""
        self._tokenizer, self._assumed = tokenizer, assumed
        self._frame = _probe(tokenizer) if tokenizer and tokenizer.chat_template else None
        self._bos: str = (tokenizer.bos_token if tokenizer else None) or ""
        self._pad: str = (tokenizer.pad_token if tokenizer else None) or ""
        stops = [self._frame.end_of_turn] if self._frame else []
        if tokenizer:
            stops += [tokenizer.eos_token, self._pad, *tokenizer.convert_ids_to_tokens(list(stop_ids))]
        self._stops = tuple(filter(None, [*stops, *(_USUAL_STOPS if assumed else ())]))

    def sample(self, prompt: Prompt, response: str, reference: Any) -> Sample:
        """The response is plain text, whatever it spells."""
        if not isinstance(prompt, str):
            return Sample(prompt, self._without_stop(response), reference=reference)
        turns, begun = self._parse(prompt) or (self._plain(prompt), "")
        self._plain(begun)  # Markup here would be a turn or a header that the template did not account for.
        return Sample(turns, _EMPTY_REASONING.sub("", begun) + self._without_stop(response), reference=reference)

    def whole(self, text: str, reference: Any, as_turns: bool) -> Sample | None:
        """For a conversation that comes as one text. None if it is in no template.

        A policy can spell any later header, so all that follows the first is the completion. It is turns only if
        the reward takes those, and it is whole rounds.
        """
        frame, text = self._frame, text.removeprefix(self._bos)
        before, header, rest = text.partition(frame.before_response) if frame else (text, "", "")
        if not frame or not (first := self._parse(before + header)):
            self._plain(text)
            return None
        response = _EMPTY_REASONING.sub("", self._without_stop(rest.removeprefix(frame.header_end)))
        turns, last = self._parse(text) or ([], "")
        later = turns[len(first[0]) :]
        alternates = rest.count(frame.before_response) == rest.count(frame.after_assistant) == len(later) / 2
        if not (as_turns and later and alternates and all(turn.content for turn in later[1::2])):
            return Sample(first[0], response, reference=reference)
        later.append(Message(role="assistant", content=_EMPTY_REASONING.sub("", self._without_stop(last))))
        return Sample(first[0], later, reference=reference, as_sent=response)

    def response_in(self, query: str, prompt: str) -> str:
        """What follows the prompt, which may have been cut at its start, and has been through the tokenizer."""
        versions = [prompt]
        if self._tokenizer and not query.startswith(prompt):
            ids = self._tokenizer.encode(valid_text(prompt), add_special_tokens=False)
            versions.append(str(self._tokenizer.decode(ids)))
        query = query.removeprefix(self._bos).lstrip("\ufffd")  # The cut may fall inside a character.
        for version in versions:
            anchor, end = version.removeprefix(self._bos)[-_ANCHOR_CHARACTERS:], len(version)
            for _ in range(_ANCHOR_TRIES):
                if (start := query.rfind(anchor, 0, end)) < 0:
                    break
                if version.endswith(query[: (end := start + len(anchor))]):
                    return query[end:]
                end -= 1
        raise ItemError("its query does not start with its prompt, or with the end of it")

    def _parse(self, text: str) -> tuple[list[Message], str] | None:
        """The turns, and what the reply to them has so far."""
        if not (frame := self._frame):
            return None
        body, found, begun = text.removeprefix(self._bos).rpartition(frame.before_response)
        turns = []
        if not (start := frame.before_user.match(body)) and frame.around_system:
            start = frame.around_system.match(body)
            turns = [Message(role="system", content=start[1])] if start else []
        if not found or not start:
            return None
        rounds = body[start.end() :].split(frame.after_user)
        turns.append(Message(role="user", content=rounds[0]))
        for exchange in rounds[1:]:
            answer, _, question = exchange.partition(frame.after_assistant)
            turns += [Message(role="assistant", content=answer), Message(role="user", content=question)]
        return turns, begun.removeprefix(frame.header_end)

    def _plain(self, prompt: str) -> str:
        if found := _MARKUP.search(prompt := prompt.removeprefix(self._bos)):
            whose = "this reward's own; start the server with" if self._assumed else "that of"
            raise InvalidRequest(
                f"the prompt has {found[0]}, so it is in a chat template, and not in {whose} --policy-tokenizer, "
                "which takes the policy's folder or Hugging Face id"
            )
        return prompt

    def _without_stop(self, response: str) -> str:
        for ending in (response, response.removesuffix("\n")):
            if stop := next((stop for stop in self._stops if ending.endswith(stop)), None):
                return ending.removesuffix(stop)
        return response


def load_policy(source: str) -> Policy:
    from rewardserve.model.files import Folder  # Late: a server of rules never imports torch.

    folder = Folder(source, weights=False)
    stops = folder.read_json("generation_config.json").get("eos_token_id") or []
    return Policy(folder.tokenizer, stops if isinstance(stops, list) else [stops])


def _probe(tokenizer: "TokenizersBackend") -> _Frame | None:
    from rewardserve.model.rendering.layout import with_date

    def between(*roles: str, to_answer: bool = False) -> list[str]:
        turns = [{"role": role, "content": _TEXT} for role in roles]
        template = with_date(tokenizer.get_chat_template(), _DATE)
        text = tokenizer.apply_chat_template(
            turns, chat_template=template, tokenize=False, add_generation_prompt=to_answer
        )
        return str(text).removeprefix(tokenizer.bos_token or "").split(_TEXT)

    def pattern(*texts: str) -> re.Pattern[str]:
        return re.compile("((?s:.*?))".join(re.escape(text).replace(_DATE, ".{1,40}?") for text in texts))

    try:
        start, after_user, after_assistant, last = between("user", "assistant", "user", to_answer=True)
    except Exception:  # A template is a program, and can raise anything.
        return None
    around_system = None
    with suppress(Exception):  # Some refuse a system turn.
        before, after, _ = between("system", "user")
        around_system = pattern(before, after)
    before_response = re.split(r"</?think>|<\Z", last[: common_start(after_user, last)])[0]
    rest = last.removeprefix(before_response)
    header_end = "" if rest.rstrip().endswith("<think>") else rest
    end_of_turn = re.match(r"\s*(<[^<>]+>)?", after_assistant)
    if not (before_response.strip() and after_assistant and end_of_turn):
        return None
    return _Frame(
        pattern(start), around_system, after_user, after_assistant, before_response, header_end, end_of_turn[1] or ""
    )
