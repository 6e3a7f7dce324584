"""A reply as one reward for each of the policy's own tokens."""

from bisect import bisect_left
from collections.abc import Sequence

from rewardserve.client.results import Result, ServerError
from rewardserve.wire import Step, Tokens


def token_rewards(
    result: Result,
    index: int,
    offsets: Sequence[Sequence[int]],
    *,
    dense: float = 0,
    beta: float = 0,
    logprobs: Sequence[float] = (),
    ref_logprobs: Sequence[float] = (),
) -> list[float]:
    """For completion `index`, whose policy tokens have these (start, end) character offsets.

    The sequence score goes on the last token, and each token gets -beta * (logprob - ref_logprob). `dense` weighs
    what is added from the details: a step's score on the token that ends it, or on each token the per-token
    score at its end.
    """
    score = result.scores[index]
    if score is None:
        raise ServerError(422, next(error for error in result.errors if error["index"] == index))
    if not len(offsets):
        raise ValueError("there is no token to put the score on; count the stop token too")
    if beta and not len(offsets) == len(logprobs) == len(ref_logprobs):
        raise ValueError(f"there are {len(offsets)} tokens, and {len(logprobs)} and {len(ref_logprobs)} logprobs")
    rewards = [0.0] * len(offsets)
    if beta:
        rewards = [-beta * (float(policy) - float(ref)) for policy, ref in zip(logprobs, ref_logprobs, strict=True)]
    if dense:
        for token, value in _placed(result, index, offsets):
            rewards[token] += dense * value
    rewards[-1] += score
    return rewards


def _placed(result: Result, index: int, offsets: Sequence[Sequence[int]]) -> list[tuple[int, float]]:
    if not result.details or result.kind not in ("orm", "prm", "value"):
        raise ValueError("dense rewards need the details of an orm, a prm or a value head")
    detail = result.details[index]
    # Special tokens have empty spans, often (0, 0), so only those that hold text are placed.
    ends = {token: int(end) for token, (start, end) in enumerate(offsets) if end > start}
    if "steps" in detail:
        return _on_step_ends(detail["steps"], ends, last_token=len(offsets) - 1)
    if "tokens" in detail:
        return _on_each_token(detail["tokens"], ends)
    return []  # A bad item that was given the failure score.


def _on_step_ends(steps: list[Step], ends: dict[int, int], last_token: int) -> list[tuple[int, float]]:
    tokens = list(ends) or [last_token]
    places = list(ends.values())
    placed = []
    for step in steps:
        closing = min(bisect_left(places, step["end"]), len(tokens) - 1)
        placed.append((tokens[closing], step["score"]))
    return placed


def _on_each_token(scored: Tokens, ends: dict[int, int]) -> list[tuple[int, float]]:
    values = scored.get("probs") or scored["values"]
    scored_ends = [end for _, end in scored["offsets"]]
    placed = []
    for token, end in ends.items():
        covering = bisect_left(scored_ends, end)
        if covering < len(values):
            placed.append((token, values[covering]))
    return placed
