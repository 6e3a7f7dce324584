"""Every error that is raised on purpose. Each message names the cause."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self


class RewardserveError(Exception):
    """`type` is the stable name that replies and metrics show. `index` is the item at fault, if one is."""

    type = "internal_error"
    index: int | None = None


class SetupError(RewardserveError):
    """A checkpoint, setting or data file that cannot be used."""

    type = "unusable"


class InvalidRequest(RewardserveError):
    type = "invalid_request"


class UnknownModel(RewardserveError):
    type = "unknown_model"


class Unauthorized(RewardserveError):
    type = "unauthorized"


class OtherWeights(RewardserveError):
    """The reward's fingerprint is not the one that the request expects."""

    type = "other_weights"


class TooLarge(RewardserveError):
    type = "too_large"


class Stalled(RewardserveError):
    type = "stalled"


class Overloaded(RewardserveError):
    """The same request may succeed later."""

    type = "overloaded"


class ItemError(RewardserveError):
    """One item cannot be scored. The others in its request can."""

    type = "invalid_item"

    def at(self, index: int) -> Self:
        located = self.__class__(f"item {index}: {self}")
        located.index = index
        return located


class InvalidText(ItemError):
    type = "invalid_text"


class TooLong(ItemError):
    type = "too_long"


class NonFiniteScore(ItemError):
    type = "non_finite_score"


class EmptyCompletion(ItemError):
    type = "empty_completion"


class BadReference(ItemError):
    type = "bad_reference"


class UnknownRoute(ItemError):
    type = "unknown_route"


class NoVerdict(ItemError):
    type = "no_verdict"


class FunctionFailed(ItemError):
    type = "function_failed"


def describe(problems: Iterable[Mapping[str, Any]], under: str = "", most: int = 5) -> str:
    """Pydantic's findings as one line that names each field."""
    lines = []
    for problem in list(problems)[:most]:
        # Names in angle brackets tag the branches of a union; the user never wrote them.
        field = ".".join(str(part) for part in (under, *problem["loc"]) if str(part)[:1] not in ("", "<"))
        unknown = problem["type"] == "extra_forbidden"
        message = "unknown field" if unknown else problem["msg"].removeprefix("Value error, ")
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines)


ROW_FAULTS = (ValueError, LookupError, TypeError, AttributeError)
"""What reading a row of the wrong build raises. Pydantic's errors are among them."""


def describe_row_fault(error: Exception, most: int = 5) -> str:
    findings = getattr(error, "errors", None)  # Pydantic's, which the client must not import.
    if findings:
        return describe(findings(), most=most)
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return str(error)


@contextmanager
def about_reward(name: str) -> Iterator[None]:
    """Says which table of the config a SetupError comes from."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"rewards.{name}: {error}") from None
