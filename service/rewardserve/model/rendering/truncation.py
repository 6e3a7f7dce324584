"""Cutting an item to fit. Text is cut and rendered again, so the result is always a whole conversation."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from rewardserve.data.messages import INSTRUCTING, Turn
from rewardserve.model.rendering.draft import Draft, Step
from rewardserve.model.rendering.layout import NO_REPLY

# The shares of the limit to which a prompt is cut. With few sizes, most of a group still shares its prompt.
_PROMPT_SHARES = (3 / 4, 1 / 2, 1 / 4)
# For a question that is itself over the limit. No completion may squeeze it further than the last.
_QUESTION_SHARES = (3 / 4, 1 / 2)

Length = Callable[[Draft], int]


def shorten(draft: Draft, length: Length, limit: int, cut_completion: bool) -> Draft | None:
    """Drops the oldest text around the question, and then, if allowed, the completion's end. None if nothing fits."""
    prompts = _Prompts(draft, length, limit)
    shortest = replace(draft, prompt=prompts.shortest)
    spare = limit - length(shortest)
    if spare < 0:
        if not cut_completion:
            return None
        return _with_completion_cut(shortest, length, limit)
    for prompt in prompts.longer(spare):
        longer = replace(draft, prompt=prompt)
        if length(longer) <= limit:
            return longer
    return shortest


class _Prompts:
    """The few versions of a prompt. None depends on the completion."""

    def __init__(self, draft: Draft, length: Length, limit: int) -> None:
        if draft.replies:
            self._blank = replace(draft, replies=NO_REPLY, steps=[])
        else:
            self._blank = replace(draft, replies=[], steps=[Step(0, 0, "")])
        self._turns = draft.prompt
        self._length = length
        users = [place for place, turn in enumerate(self._turns) if turn["role"] == "user"]
        self._question = users[-1] if users else len(self._turns) - 1
        self.shortest = self._with_history(0)
        self._keeping: Callable[[int], list[Turn]] = self._with_history
        self._budgets = [int(share * limit) for share in _PROMPT_SHARES]
        if self._turns and self._tokens(self.shortest) >= limit:  # No completion would fit beside the question.
            frame = self._tokens(self._with_question(0))
            *self._budgets, least = (frame + int(share * (limit - frame)) for share in _QUESTION_SHARES)
            self._keeping = self._with_question
            self.shortest = self._longest(least) or self.shortest

    def longer(self, spare: int) -> Iterator[list[Turn]]:
        """Those with at most `spare` tokens more than the shortest, longest first."""
        most = self._tokens(self.shortest) + spare
        for budget in self._budgets:
            if budget <= most:
                prompt = self._longest(budget)
                if prompt:
                    yield prompt

    def _tokens(self, prompt: list[Turn]) -> int:
        return self._length(replace(self._blank, prompt=prompt))

    def _longest(self, budget: int) -> list[Turn] | None:
        count = _largest(lambda count: self._tokens(self._keeping(count)), _characters(self._turns), budget)
        if count is None:
            return None
        return self._keeping(count)

    def _with_history(self, count: int, question: str | None = None) -> list[Turn]:
        """The question, and the last `count` characters of the rest. Emptied rounds go whole."""
        kept: list[Turn] = []
        for place, turn in reversed(list(enumerate(self._turns))):
            content = turn["content"]
            if place != self._question:
                content = content[max(0, len(content) - count) :]
                count = max(0, count - _weight(turn))
            elif question is not None:
                content = question
            kept.append(turn | {"content": content})
            if not count and turn["role"] == "user":
                if place and self._turns[0]["role"] in INSTRUCTING:  # It stays, as structure.
                    kept.append(self._turns[0] | {"content": ""})
                break
        return kept[::-1]

    def _with_question(self, count: int) -> list[Turn]:
        """`count` characters of it, from both ends, since what is asked may stand at either."""
        text = self._turns[self._question]["content"]
        head = min(count, len(text)) // 2
        tail = text[max(head, len(text) - count + head) :]
        if not head:
            return self._with_history(0, tail)
        # The space keeps the two ends from spelling a control token together.
        return self._with_history(0, f"{text[:head]} {tail}")


def _with_completion_cut(draft: Draft, length: Length, limit: int) -> Draft | None:
    def longest(keeping: Callable[[int], Draft], most: int) -> Draft | None:
        kept = _largest(lambda count: length(keeping(count)), most, limit)
        if kept is None:
            return None
        return keeping(kept)

    def with_characters(count: int) -> Draft:
        return replace(draft, replies=_oldest(draft.replies, count))

    def through_step(last: int) -> Draft:
        return replace(draft, steps=draft.steps[: last + 1])

    def with_first_step_cut(count: int) -> Draft:
        start, end, text = draft.steps[0]
        return replace(draft, steps=[Step(start, min(end, start + count), text[:count])])

    if draft.replies:
        return longest(with_characters, _characters(draft.replies))
    # Steps go whole, so that scores stay aligned with them. Only a first step that is too long is cut.
    whole_steps = longest(through_step, len(draft.steps) - 1)
    return whole_steps or longest(with_first_step_cut, len(draft.steps[0].text))


def _largest(length: Callable[[int], int], most: int, limit: int) -> int | None:
    """The largest count up to `most` with a length within the limit. Length grows about linearly with it."""
    low = 0
    low_length = length(low)
    if low_length > limit:
        return None
    # Doubling from below keeps each trial near the limit, however long the whole text is.
    high = min(most, 4 * limit)
    high_length = length(high)
    while high_length <= limit:
        if high == most:
            return most
        low, low_length = high, high_length
        high = min(most, 2 * high)
        high_length = length(high)
    # Interpolation is fast where the length is linear, and halving in between bounds the worst case.
    halve = False
    while high - low > 1 and low_length < limit:
        share = 0.5 if halve else (limit - low_length) / (high_length - low_length)
        halve = not halve
        step = max(1, round(share * (high - low)))
        middle = min(high - 1, low + step)
        middle_length = length(middle)
        if middle_length <= limit:
            low, low_length = middle, middle_length
        else:
            high, high_length = middle, middle_length
    return low


def _characters(turns: list[Turn]) -> int:
    return sum(map(_weight, turns))


def _weight(turn: Turn) -> int:
    """Calls stay or go whole, and count as one character."""
    if "tool_calls" in turn:
        return len(turn["content"]) + 1
    return len(turn["content"])


def _oldest(turns: list[Turn], count: int) -> list[Turn]:
    """The first `count` characters, ending on an assistant turn."""
    kept = []
    for turn in turns:
        kept.append(turn | {"content": turn["content"][:count]})
        count = max(0, count - _weight(turn))
        if not count and turn["role"] == "assistant":
            break
    return kept
