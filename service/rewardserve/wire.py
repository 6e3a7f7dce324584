"""What the routes give. These are plain dicts, so a reply with a million numbers is not checked one by one."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

StepClass = Literal["wrong", "neutral", "correct"]
PASS_FAIL_KINDS = ("math", "exact", "tests", "format")
"""The rules that give 1 to a completion that passes, and less to any other."""
PROBABILITY_KINDS = ("orm", "prm", "verifier", *PASS_FAIL_KINDS)
"""The rewards whose raw score is the chance that a completion is right."""
Weighing = Literal["sum", "softmax", "majority"]


class Error(TypedDict):
    type: str
    message: str
    index: NotRequired[int]


class ErrorReply(TypedDict):
    error: Error


class Step(TypedDict):
    start: int
    end: int
    score: float
    label: StepClass
    probs: dict[StepClass, float]


class Tokens(TypedDict):
    """`probs` from an orm, `values` from a value head. Offsets count the completion's characters."""

    probs: NotRequired[list[float]]
    values: NotRequired[list[float]]
    offsets: list[tuple[int, int]]


class Record(TypedDict):
    """Against the others of its prompt. A flip is a tie because the verdict changed with the order."""

    wins: int
    ties: int
    losses: int
    flips: int


class Detail(TypedDict):
    """`answer` is what a rule compared, a `flag` says why it could not, and `extra` is from the user's function.

    A combination has `parts`, `flags` and `extras`, by the name of each reward under it that scored the item.
    """

    truncated: bool
    objectives: NotRequired[dict[str, float]]
    answer: NotRequired[str]
    flag: NotRequired[str]
    passed: NotRequired[list[bool]]
    record: NotRequired[Record]
    extra: NotRequired[dict[str, Any]]
    route: NotRequired[str]
    parts: NotRequired[dict[str, float]]
    flags: NotRequired[dict[str, str]]
    extras: NotRequired[dict[str, dict[str, Any]]]
    steps: NotRequired[list[Step]]
    tokens: NotRequired[Tokens]
    error: NotRequired[Error]


class Usage(TypedDict):
    input_tokens: int
    computed_tokens: int


class ScoreReply(TypedDict):
    """Every list but `errors` follows the request's order."""

    model: str
    kind: str
    fingerprint: str
    scores: list[float | None]
    advantages: NotRequired[list[float | None]]
    normalize: NotRequired[Literal["group", "batch"]]
    details: NotRequired[list[Detail]]
    errors: NotRequired[list[Error]]
    usage: Usage


class Rank(TypedDict):
    index: int
    score: float | None


class Vote(TypedDict):
    """One final answer, its share of all the weight, and the completions that gave it, best first."""

    answer: str
    share: float
    indices: list[int]


class RerankReply(ScoreReply):
    """`ranking` is best first, with ties in input order and unscored items last. After a vote, it follows `votes`."""

    ranking: list[Rank]
    weighing: NotRequired[Weighing]
    votes: NotRequired[list[Vote]]


class CompareReply(ScoreReply):
    """`probability`, for a bt only, is that of chosen being preferred."""

    chosen_score: float | None
    rejected_score: float | None
    margin: float | None
    probability: NotRequired[float | None]


class RenderedItem(TypedDict):
    text: str
    token_ids: list[int]
    positions: list[int]
    token_type_ids: NotRequired[list[int]]
    truncated: bool


class RenderReply(TypedDict):
    model: str
    kind: str
    items: list[RenderedItem | ErrorReply]


class Quantization(TypedDict):
    """The change in the probes' scores, as a share of their spread within groups. `error` is the larger of the two."""

    type: Literal["int8"]
    error: float
    short: float
    long: float
    bound: float


class Moments(TypedDict):
    mean: float
    std: float


class ScaleMove(TypedDict):
    """The scores of some built-in texts. `shift` is in old standard deviations, and `stretch` is a factor."""

    before: Moments
    after: Moments
    shift: float | None
    stretch: float | None


class ModelInfo(TypedDict):
    """`kind` is a model's kind, or any other reward's type. Only a model has `family` and what follows it."""

    name: str
    default: bool
    kind: str
    fingerprint: str
    defaults: dict[str, Any]
    parts: NotRequired[list[str]]
    by: NotRequired[str]
    family: NotRequired[str]
    rendering: NotRequired[str]
    system: NotRequired[str]
    classes: NotRequired[list[StepClass]]
    labels: NotRequired[list[str]]
    step_marker: NotRequired[str]
    step_separator: NotRequired[str]
    objectives: NotRequired[list[str]]
    objective_weights: NotRequired[list[float]]
    held_out: NotRequired[float]
    moments: NotRequired[tuple[float, float]]
    temperature: NotRequired[float]
    scale_move: NotRequired[ScaleMove]
    regression: NotRequired[bool]
    path: NotRequired[Literal["packed", "unpadded", "padded", "single"]]
    attention: NotRequired[Literal["blocks", "varlen", "varlen+graphs", "triton", "triton+graphs"]]
    fused: NotRequired[bool]
    batch_invariant: NotRequired[bool]
    quantization: NotRequired[Quantization]
    device: NotRequired[str]
    dtype: NotRequired[str]
    max_length: NotRequired[int]
    batch_tokens: NotRequired[int]
    cache_tokens: NotRequired[int]
    queue_tokens: NotRequired[int]


class ModelsReply(TypedDict):
    models: list[ModelInfo]


class Status(TypedDict):
    status: Literal["ok"]


def best_first(scores: Sequence[float | None], errors: Sequence[Error]) -> list[int]:
    """Indices. Ties keep their order, and bad items come last."""
    bad = {error["index"] for error in errors} | {index for index, score in enumerate(scores) if score is None}
    return sorted(range(len(scores)), key=lambda index: (index in bad, -(scores[index] or 0)))


def gives_probabilities(reward: ModelInfo) -> bool:
    """Whether its raw scores are probabilities, and no mean, std or clip moves them before they are served."""
    defaults = reward["defaults"]
    lowest, highest = defaults.get("clip", (0, 1))
    is_moved = "mean" in defaults or "std" in defaults or lowest > 0 or highest < 1
    return reward["kind"] in PROBABILITY_KINDS and not is_moved


def rewards_under(name: str, models: Mapping[str, ModelInfo]) -> list[ModelInfo]:
    """That reward, and then its parts at any depth, each once."""
    names = [name]
    for reward in names:
        names += [part for part in models[reward].get("parts", []) if part not in names]
    return [models[reward] for reward in names]
