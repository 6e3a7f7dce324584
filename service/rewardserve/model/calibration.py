"""The scale that `rewardtrain calibrate` stores beside a checkpoint's weights."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, ValidationError

from rewardserve.config import Aggregate, Strict
from rewardserve.errors import SetupError, describe

CALIBRATION_FILE = "reward_scale.json"

Positive = Annotated[FiniteFloat, Field(gt=0)]


class Calibration(Strict):
    format_version: Literal[1]
    weights: str
    """The fingerprint of those that it was fitted to."""
    aggregate: Aggregate
    moments: tuple[FiniteFloat, Positive] | None = None
    """The mean and the std. A bt's temperature is its std."""
    temperature: Positive | None = None
    """For an orm or a prm: its logits are divided by this."""

    def check_weights(self, weights: str, folder: Path) -> None:
        if weights != self.weights:
            advice = "run rewardtrain calibrate again, or delete it"
            raise SetupError(f"{folder / CALIBRATION_FILE} was fitted to other weights; {advice}")

    def write(self, folder: Path) -> None:
        """In one step, since a server may be reloading."""
        unfinished = folder / f"{CALIBRATION_FILE}.unfinished"
        try:
            unfinished.write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n", "utf-8")
            unfinished.replace(folder / CALIBRATION_FILE)
        except OSError as error:
            raise SetupError(f"cannot write in {folder}: {error.strerror}") from None


def read_calibration(folder: Path) -> Calibration | None:
    file = folder / CALIBRATION_FILE
    try:
        return Calibration.model_validate_json(file.read_text("utf-8-sig"))
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise SetupError(f"{file}: {describe(error.errors())}") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None
