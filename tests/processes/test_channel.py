"""Calls between processes: each gets its own reply, in whatever order and pieces the replies come."""

import asyncio
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardserve.channel import Channel
from rewardserve.errors import Overloaded, RewardserveError, TooLong


class Handler:
    dropped = 0

    async def echo(self, value, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        return value

    async def forever(self):
        try:
            await asyncio.Future()
        finally:
            self.dropped += 1

    def refuse(self):
        raise TooLong("too long").at(3)

    def crash(self):
        raise KeyError("private")


async def pair():
    ours, theirs = socket.socketpair()
    return await Channel("the other").connect(ours), await Channel("the caller", Handler()).connect(theirs)


@given(st.lists(st.tuples(st.sampled_from([0, 1, 70_000, 900_000]), st.integers(0, 9), st.booleans()), max_size=12))
@settings(max_examples=30)
def test_each_call_gets_its_own_reply(calls):
    async def run():
        caller, worker = await pair()
        sent = [(n, bytes([n]) * size) for n, (size, _, _) in enumerate(calls)]
        replies = [caller.call("echo", value, turns) for value, (_, turns, _) in zip(sent, calls, strict=True)]
        for reply, (_, _, cancelled) in zip(replies, calls, strict=True):
            cancelled and reply.cancel()
        for value, reply in zip(sent, replies, strict=True):
            assert reply.cancelled() or await reply == value
        caller._transport.abort()
        await worker.closed.wait()

    asyncio.run(run())


def test_errors_cross_and_a_death_or_a_cancellation_drops_the_work():
    async def run():
        caller, worker = await pair()
        with pytest.raises(TooLong, match="item 3") as caught:
            await caller.call("refuse")
        assert caught.value.index == 3
        with pytest.raises(RewardserveError, match=r"^KeyError; the server's log"):
            await caller.call("crash")
        cancelled, orphaned = caller.call("forever"), caller.call("forever")
        await caller.call("echo", 0, 2)
        cancelled.cancel()
        await caller.call("echo", 0, 9)
        assert worker._handler.dropped == 1
        caller._transport.abort()
        with pytest.raises(Overloaded, match="the other has died"):
            await orphaned
        await worker.closed.wait()
        await asyncio.sleep(0)
        assert worker._handler.dropped == 2

    asyncio.run(run())
