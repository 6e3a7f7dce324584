"""Text in the policy's chat template, taken apart again so that a reward model can render it in its own."""

import re
from collections.abc import Sequence
from itertools import cycle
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
_ANCHOR_CHARACTERS = 16
_ANCHOR_TRIES = 1000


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
        messages = []
        for text, is_users in zip(texts, cycle((False, True))):
            if is_users and self.tools:
                messages += user_messages(text)
            elif is_users:
                messages.append(Message(role="user", content=text))
            elif self.tools:
                messages.append(assistant_message(text))
            else:
                messages.append(Message(role="assistant", content=text))
        return messages

    def sample(self, response: str, reference: Any, rounds: list[str] | None = None) -> Sample:
        """The prompt shows whether <think> was opened, so no option has to say."""
        turns = []
        if rounds or self.tools:
            turns = self.turns(rounds or [response])
        if len(turns) <= 1 and all(turn.is_plain for turn in turns):
            return Sample(self.prompt, response, self.tools, reference=reference, think_opened=False)
        return Sample(self.prompt, turns, self.tools, reference=reference, as_sent=response, think_opened=False)


class Policy:
    def __init__(
        self, tokenizer: "TokenizersBackend | None", stop_ids: Sequence[int] = (), assumed: bool = False
    ) -> None:
        """`assumed` is for a tokenizer that the user has not said is the policy's."""
        self._tokenizer = tokenizer
        self._assumed = assumed
        self._frame = None
        if tokenizer and tokenizer.chat_template:
            self._frame = learn_frame(tokenizer)
        self.opens_think = bool(self._frame and self._frame.opens_think)
        self._bos = ""
        stops = []
        if self._frame:
            stops.append(self._frame.end_of_turn)
        if tokenizer:
            self._bos = tokenizer.bos_token or ""
            stops += [tokenizer.eos_token, tokenizer.pad_token, *tokenizer.convert_ids_to_tokens(list(stop_ids))]
        if assumed:
            stops += _USUAL_STOPS
        self._stops = tuple(filter(None, stops))

    def sample(self, prompt: Prompt, response: str, reference: Any) -> Sample:
        """The response is plain text, whatever it spells."""
        if not isinstance(prompt, str):
            return Sample(prompt, self._without_stop(response), reference=reference)
        chat = self._parse(prompt)
        if not chat:
            return Sample(self._plain(prompt), self._without_stop(response), reference=reference)
        self._plain(chat.begun)  # Markup here would be a turn or a header that the template did not account for.
        return chat.sample(_EMPTY_REASONING.sub("", chat.begun) + self._without_stop(response), reference)

    def whole(self, text: str, reference: Any, as_turns: bool) -> Sample | None:
        """For a conversation that comes as one text. None if it is in no template.

        A policy can spell any later header, so all that follows the first is the completion. It is turns only if
        the reward takes those, and it is whole rounds.
        """
        frame = self._frame
        text = text.removeprefix(self._bos)
        if not frame:
            self._plain(text)
            return None
        before, header, rest = text.partition(frame.before_response)
        first = self._parse(before + header)
        if not first:
            self._plain(text)
            return None
        response = self._reply(rest.removeprefix(frame.header_end))
        chat = self._parse(text) or first
        later = chat.texts[len(first.texts) :]
        alternates = rest.count(frame.before_response) == rest.count(frame.after_assistant) == len(later) / 2
        users_texts = later[1::2]
        if not (as_turns and later and alternates and all(users_texts)):
            return first.sample(response, reference)
        return first.sample(response, reference, [*later, self._reply(chat.begun)])

    def response_in(self, query: str, prompt: str) -> str:
        """What follows the prompt, which may have been cut at its start, and has been through the tokenizer."""
        versions = [prompt]
        if self._tokenizer and not query.startswith(prompt):
            ids = self._tokenizer.encode(valid_text(prompt), add_special_tokens=False)
            versions.append(str(self._tokenizer.decode(ids)))
        query = query.removeprefix(self._bos).lstrip("\ufffd")  # The cut may fall inside a character.
        for version in versions:
            anchor = version.removeprefix(self._bos)[-_ANCHOR_CHARACTERS:]
            end = len(version)
            for _ in range(_ANCHOR_TRIES):
                start = query.rfind(anchor, 0, end)
                if start < 0:
                    break
                end = start + len(anchor)
                if version.endswith(query[:end]):
                    return query[end:]
                end -= 1
        raise ItemError("its query does not start with its prompt, or with the end of it")

    def _parse(self, text: str) -> _Chat | None:
        frame = self._frame
        if not frame:
            return None
        body, header, begun = text.removeprefix(self._bos).rpartition(frame.before_response)
        if not header:
            return None
        opening = frame.opening(body)
        if not opening:
            return None

        system = opening.system
        tools = None
        if opening.declarations:
            tools = declared_tools(opening.declarations)
            if not tools:
                system = paragraphs(system or "", tools_text(opening.declarations.strip()))
        instructions = []
        if system is not None:
            instructions.append(Message(role="system", content=system))

        first, *exchanges = body[opening.end :].split(frame.after_user)
        texts = [first]
        for exchange in exchanges:
            reply, _, question = exchange.partition(frame.after_assistant)
            texts += [reply, question]
        return _Chat(instructions, texts, tools, begun.removeprefix(frame.header_end))

    def _plain(self, prompt: str) -> str:
        """The prompt without its BOS. One that has a template's markup is refused."""
        prompt = prompt.removeprefix(self._bos)
        markup = _MARKUP.search(prompt)
        if markup:
            whose = "this reward's own; start the server with" if self._assumed else "that of"
            raise InvalidRequest(
                f"the prompt has {markup[0]}, so it is in a chat template, and not in {whose} --policy-tokenizer, "
                "which takes the policy's folder or Hugging Face id"
            )
        return prompt

    def _reply(self, text: str) -> str:
        """Without an empty think block before it, or a stop token after it."""
        return _EMPTY_REASONING.sub("", self._without_stop(text))

    def _without_stop(self, response: str) -> str:
        for text in (response, response.removesuffix("\n")):
            for stop in self._stops:
                if text.endswith(stop):
                    return text.removesuffix(stop)
        return response


def load_policy(source: str) -> Policy:
    from rewardserve.model.files import Folder  # Late: a server of rules never imports torch.

    folder = Folder(source, weights=False)
    return Policy(folder.tokenizer, folder.stop_ids)
