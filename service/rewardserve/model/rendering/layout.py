"""Turns become one text, with a record of where each of the completion's characters went."""

import re
from dataclasses import replace
from typing import NamedTuple

from rewardserve.data.inline import spelt_out, with_tools
from rewardserve.data.sample import common_start
from rewardserve.model.rendering.draft import Draft

# Stands for a reply's text. As a lone surrogate, it is in no valid input.
SLOT = "\udfff"
NO_REPLY = [{"role": "assistant", "content": ""}]
_THINK_TAGS = ("<think>", "</think>")
_THINK_TAG = re.compile("(</?think>)")

Anchors = list[tuple[int, int]]
"""Rising pairs of (place in the text, place in one reply). The first and the last bound the reply."""


class Layout(NamedTuple):
    text: str
    replies: list[Anchors]
    """One entry for each assistant message of the completion."""

    @property
    def reply_starts(self) -> list[int]:
        """Where each reply starts in the text."""
        return [anchors[0][0] for anchors in self.replies]


def lay_out_plainly(draft: Draft) -> Layout:
    """With no template, one prompt and one reply are joined directly, as TRL does. More turns get labels."""
    prompt = [(turn["role"], spelt_out(turn)) for turn in with_tools(draft.prompt, draft.tools)]
    replies = []
    contents = []
    for turn in draft.replies:
        if turn["role"] == "assistant":
            replies.append((turn["role"], SLOT))
            contents.append(spelt_out(turn))
        else:
            replies.append((turn["role"], turn["content"]))
    if len(prompt) <= 1 and len(replies) <= 1:
        frame = "".join(text for _, text in prompt + replies)
    else:
        frame = "\n\n".join(f"{role.title()}: {text}" for role, text in prompt + replies)
    return fill(frame.split(SLOT), contents)


def plain_opening(draft: Draft) -> str:
    return lay_out_plainly(replace(draft, replies=NO_REPLY)).text


def fill(frame: list[str], contents: list[str]) -> Layout:
    pieces = [frame[0]]
    replies = []
    end = len(frame[0])
    for content, after in zip(contents, frame[1:], strict=True):
        replies.append([(end, 0), (end + len(content), len(content))])
        pieces += [content, after]
        end += len(content) + len(after)
    return Layout("".join(pieces), replies)


def locate(text: str, frame: list[str], contents: list[str]) -> list[Anchors] | None:
    """Finds the contents in what the template made of them, or None if anything but spacing was lost.

    Templates trim replies, and re-space or add think tags. The walk goes back from the text's end.
    """
    walk = _BackwardWalk(text)
    replies: list[Anchors] = []
    try:
        for content, after in zip(reversed(contents), reversed(frame), strict=False):
            walk.over_frame(after)
            replies.append(walk.over_content(content))
        walk.over_frame(frame[0])
    except LookupError:
        return None
    return replies[::-1]


class _BackwardWalk:
    def __init__(self, text: str) -> None:
        self._text = text
        self._cursor = len(text)

    def over_frame(self, frame: str) -> None:
        between_tags = _THINK_TAG.split(frame)[::2]  # The frame's own tags need not be there.
        for piece in reversed(between_tags):
            self._over(piece, 0)

    def over_content(self, content: str) -> Anchors:
        anchors = []
        start = len(content)
        for piece in reversed(_THINK_TAG.split(content)):
            start -= len(piece)
            anchors += self._over(piece, start)
        return sorted(anchors) or [(self._cursor, len(content))] * 2

    def _over(self, piece: str, start: int) -> Anchors:
        """Moves to before `piece`, past spaces and tags only, and gives the bounds of the part that is there."""
        text = self._text
        limit = self._cursor
        core = piece.strip()
        if not core:
            return []
        end = limit
        while not text.endswith(core, 0, end):
            if text[end - 1 : end].isspace():
                end -= 1
            elif text.endswith(_THINK_TAGS, 0, end):
                end = text.rindex("<", 0, end)
            else:
                raise LookupError(core)
        begin = end - len(core)
        lead = piece.index(core)
        # As much of the piece's own spacing as the text has kept counts as part of it.
        kept_before = common_start(piece[:lead][::-1], text[max(0, begin - lead) : begin][::-1])
        kept_after = common_start(piece[lead + len(core) :], text[end:limit])
        self._cursor = begin - kept_before
        core_start = start + lead
        return [(self._cursor, core_start - kept_before), (end + kept_after, core_start + len(core) + kept_after)]
