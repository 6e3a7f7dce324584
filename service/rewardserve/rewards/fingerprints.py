"""A reward's fingerprint: it changes whenever its scores could."""

import hashlib
from functools import cache
from pathlib import Path

from rewardserve.rewards.protocol import RewardSettings

# These say how fast a reward runs or where its files lie, and change no score.
_OPERATIONAL = {"default", "details", "workers", "concurrency", "deadline", "api_key_env", "path", "backbone"}
# The parts of this package through which a score passes.
_SCORING_CODE = ("data", "model", "backends", "rewards")


def fingerprint(settings: RewardSettings, *built_on: str) -> str:
    """`built_on` stands for all else that makes its scores: weights, parts, libraries, a user's code."""
    text = "\n".join([_own_code(), settings.model_dump_json(exclude=_OPERATIONAL), *built_on])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@cache
def _own_code() -> str:
    package = Path(__file__).parents[1]
    files = [file for folder in _SCORING_CODE for file in (package / folder).rglob("*.py")]
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()
