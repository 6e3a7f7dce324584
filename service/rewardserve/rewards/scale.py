"""What a swap does to a reward's scale, and whether a scale that was chosen for the old weights suits the new."""

from statistics import fmean, pstdev
from typing import NamedTuple

from rewardserve.engine.protocol import LoadedModel
from rewardserve.errors import SetupError
from rewardserve.rewards.protocol import RewardSettings
from rewardserve.wire import Moments, ScaleMove

# Further training moves scores by less than these.
_MOST_SHIFT = 3  # In standard deviations.
_MOST_STRETCH = 4  # As a factor.
_MOST_NEWLY_OFF_SCALE = 0.5  # As a share of the scores.


class Probed(NamedTuple):
    settings: RewardSettings
    model: LoadedModel
    raw: list[float]
    """The scores of the built-in texts. Empty if it could not give them."""

    @property
    def scaled(self) -> list[float]:
        applied = self.settings.with_scale_of(self.model)
        return [(score - applied.mean) / applied.std for score in self.raw]

    @property
    def is_calibrated(self) -> bool:
        """Whether its mean and std come from a calibration."""
        return bool(self.model.calibration) and self.settings.with_scale_of(self.model) is not self.settings

    @property
    def off_scale(self) -> float:
        """The share that would be clipped, or would lose to a failure."""
        lowest, highest = self.settings.clip or (-float("inf"), float("inf"))
        if self.settings.failure_score is not None:
            lowest = max(lowest, self.settings.failure_score)
        return fmean(not lowest <= score <= highest for score in self.scaled)


def checked_move(old: Probed, new: Probed) -> ScaleMove | None:
    """Raises if the new scores would be on a scale that nobody chose."""
    is_chosen = new.is_calibrated or new.settings.model_fields_set & {"mean", "std", "standardize"}
    if old.is_calibrated and not is_chosen:
        raise SetupError(
            "the old weights brought a mean and std, and the new bring none; run rewardtrain calibrate on them, "
            "or set standardize = false"
        )
    if not old.raw:
        return None
    before, after = _moments(old.scaled), _moments(new.scaled)
    stated = new.settings.stated_scale()
    if stated and stated == old.settings.stated_scale() and _is_stale(old, new):
        raise SetupError(
            f"on ordinary texts the old weights score {before['mean']:.3g} ± {before['std']:.3g} and the new "
            f"{after['mean']:.3g} ± {after['std']:.3g}, so its mean, std, clip or failure_score is stale; "
            "change them in its table, and reload again"
        )
    if not before["std"]:
        return ScaleMove(before=before, after=after, shift=None, stretch=None)
    shift = (after["mean"] - before["mean"]) / before["std"]
    return ScaleMove(before=before, after=after, shift=shift, stretch=after["std"] / before["std"])


def _moments(scores: list[float]) -> Moments:
    return Moments(mean=fmean(scores), std=pstdev(scores))


def _is_stale(old: Probed, new: Probed) -> bool:
    if new.off_scale > old.off_scale + _MOST_NEWLY_OFF_SCALE:
        return True
    if (new.settings.mean, new.settings.std) == (0, 1):
        return False
    before, after = _moments(old.scaled), _moments(new.scaled)
    unit = max(before["std"], 1)
    shifted = abs(after["mean"] - before["mean"]) > _MOST_SHIFT * unit
    stretched = not before["std"] / _MOST_STRETCH <= after["std"] <= _MOST_STRETCH * unit
    return shifted or stretched
