"""Reward models for its_hub's best-of-N, beam search and particle filtering."""

from typing import Any

from rewardserve.client.client import AsyncClient, Client
from rewardserve.client.job import Item


class _Served:
    def __init__(self, url: str, **options: Any) -> None:
        options = {"details": False} | options
        self._client, self._async_client = Client(url, **options), AsyncClient(url, **options)


class OutcomeRewardModel(_Served):
    """Scores the last message of one conversation, or of each of a list."""

    def score(self, messages: Any, **_: Any) -> list[float] | float:
        return _shaped(messages, self._client.score_items(_conversations(messages)).numbers())

    async def ascore(self, messages: Any, orchestrator: object = None, **_: Any) -> list[float] | float:
        return _shaped(messages, (await self._async_client.score_items(_conversations(messages))).numbers())


class ProcessRewardModel(_Served):
    """Despite their name, `steps` are whole partial responses. Each gets one score."""

    def score(self, prompt_or_messages: Any, steps: list[str]) -> list[float]:
        return self._client.score(_messages(prompt_or_messages), steps).numbers()

    async def ascore(self, prompt_or_messages: Any, steps: list[str]) -> list[float]:
        return (await self._async_client.score(_messages(prompt_or_messages), steps)).numbers()


def _messages(chat: Any) -> Any:
    if isinstance(chat, str):
        return chat
    listed = chat.to_chat_messages() if hasattr(chat, "to_chat_messages") else chat
    return [message if isinstance(message, dict) else message.to_dict() for message in listed]


def _is_batch(messages: Any) -> bool:
    return isinstance(messages, list) and not any(map(_is_message, messages))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) or hasattr(value, "role")


def _conversations(messages: Any) -> list[Item]:
    chats = map(_messages, messages if _is_batch(messages) else [messages])
    return [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]


def _shaped(messages: Any, scores: list[float]) -> list[float] | float:
    return scores if _is_batch(messages) else scores[0]
