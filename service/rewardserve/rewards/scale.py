"""Whether a scale that was chosen for the old weights still suits the new."""

from statistics import fmean, pstdev

from rewardserve.errors import SetupError
from rewardserve.rewards.protocol import RewardSettings

_MOST_SHIFT, _MOST_STRETCH = 3, 4
"""In standard deviations, and as a factor. Further training moves scores by less."""


def check_scale(settings: RewardSettings, old: list[float], new: list[float]) -> None:
    """`old` and `new` are raw scores of the same texts."""
    if not old or old == new:
        return
    (old_mean, old_spread), (new_mean, new_spread) = (fmean(old), pstdev(old)), (fmean(new), pstdev(new))
    is_standardized = (settings.mean, settings.std) != (0, 1)
    unit = max(old_spread, settings.std if is_standardized else 0)
    shifted = abs(new_mean - old_mean) > _MOST_SHIFT * unit
    stretched = new_spread > _MOST_STRETCH * unit or new_spread < old_spread / _MOST_STRETCH
    if (is_standardized and (shifted or stretched)) or _off_scale(settings, new) > _off_scale(settings, old) + 0.5:
        raise SetupError(
            f"on ordinary texts the old weights score {old_mean:.3g} ± {old_spread:.3g} and the new "
            f"{new_mean:.3g} ± {new_spread:.3g}, so its mean, std, clip or failure_score is stale; "
            "change them in its table, and reload again"
        )


def _off_scale(settings: RewardSettings, raw: list[float]) -> float:
    """The share that would be clipped, or would lose to a failure."""
    lowest, highest = settings.clip or (-float("inf"), float("inf"))
    if settings.failure_score is not None:
        lowest = max(lowest, settings.failure_score)
    return fmean(not lowest <= (score - settings.mean) / settings.std <= highest for score in raw)
