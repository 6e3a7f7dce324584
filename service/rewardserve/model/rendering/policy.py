"""Text in the policy's chat template, taken apart again so that a reward model can render it in its own."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardserve.data.hermes import assistant_message, declared_tools, user_messages
from rewardserve.data.inline import paragraphs, tools_text
from rewardserve.data.messages import Message
from rewardserve.data.sample import Prompt, Sample, valid_text
from rewardserve.errors import InvalidRequest, ItemError
from rewardserve.model.rendering.policy_frame import learn_frame

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# What chat templates are made of. In a prompt that fits no template that we know, they show a foreign one.
_MARKUP = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>|\[/?INST\]|<(start|end)_of_turn>|<\|turn>")
_USUAL_STOPS = ("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<end_of_turn>", "<eos>", "</s>")
_EMPTY_REASONING = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_ANCHOR_CHARACTERS, _ANCHOR_TRIES = 16, 1000


class _Chat(NamedTuple):
    system: list[Message]
    texts: list[str]
    """The user's and the assistant's, in turn."""
    tools: list[dict[str, Any]] | None
    begun: str
    """What the reply has so far."""

    @property
    def prompt(self) -> list[Message]:
        return [*self.system, Message(role="user", content=self.texts[0]), *self.turns(self.texts[1:])]

    def turns(self, texts: list[str]) -> list[Message]:
        """Of texts that start with an assistant's."""
        if not self.tools:
            return [Message(role="user" if n % 2 else "assistant", content=text) for n, text in enumerate(texts)]
        return [
            m for n, text in enumerate(texts) for m in (user_messages(text) if n % 2 else [assistant_message(text)])
        ]

    def sample(self, response: str, reference: Any, rounds: list[str] | None = None) -> Sample:
        """The prompt shows whether <think> was opened, so no option has to say."""
        turns = self.turns(rounds or [response]) if rounds or self.tools else []
        if len(turns) <= 1 and all(turn.is_plain for turn in turns):
            return Sample(self.prompt, response, self.tools, reference=reference, think_opened=False)
        return Sample(self.prompt, turns, self.tools, reference=reference, as_sent=response, think_opened=False)


class Policy:
    def __init__(
        self, tokenizer: "TokenizersBackend | None", stop_ids: Sequence[int] = (), assumed: bool = False
    ) -> None:
        """`assumed` is for a tokenizer that the user has not said is the policy's."""
        self._tokenizer, self._assumed = tokenizer, assumed
        self._frame = learn_frame(tokenizer) if tokenizer and tokenizer.chat_template else None
        self.opens_think = bool(self._frame and self._frame.opens_think)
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
        if not (chat := self._parse(prompt)):
            return Sample(self._plain(prompt), self._without_stop(response), reference=reference)
        self._plain(chat.begun)  # Markup here would be a turn or a header that the template did not account for.
        return chat.sample(_EMPTY_REASONING.sub("", chat.begun) + self._without_stop(response), reference)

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
        chat = self._parse(text) or first
        later = chat.texts[len(first.texts) :]
        alternates = rest.count(frame.before_response) == rest.count(frame.after_assistant) == len(later) / 2
        if not (as_turns and later and alternates and all(later[1::2])):
            return first.sample(response, reference)
        return first.sample(response, reference, [*later, _EMPTY_REASONING.sub("", self._without_stop(chat.begun))])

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

    def _parse(self, text: str) -> _Chat | None:
        if not (frame := self._frame):
            return None
        body, found, begun = text.removeprefix(self._bos).rpartition(frame.before_response)
        if not found or not (opening := frame.opening(body)):
            return None
        system, tools = opening.system, declared_tools(opening.declarations) if opening.declarations else None
        if opening.declarations and not tools:
            system = paragraphs(system or "", tools_text(opening.declarations.strip()))
        first, *exchanges = body[opening.end :].split(frame.after_user)
        texts = [first, *(text for exchange in exchanges for text in exchange.partition(frame.after_assistant)[::2])]
        instructions = [] if system is None else [Message(role="system", content=system)]
        return _Chat(instructions, texts, tools, begun.removeprefix(frame.header_end))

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
    return Policy(folder.tokenizer, folder.stop_ids)
