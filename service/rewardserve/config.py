"""What a user can set. The fields here are also the flags, variables and config keys."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    SecretStr,
    ValidationError,
    model_validator,
)

from rewardserve.errors import SetupError, describe
from rewardserve.wire import StepClass

Kind = Literal["bt", "orm", "prm", "value"]
Rendering = Literal["chat", "plain", "pair", "completion", "turns", "reference"]
Aggregate = Literal["min", "mean", "last", "product", "weighted"]
Truncate = Literal["error", "prompt", "completion"]

ENV_PREFIX = "REWARDSERVE_"

# A flag or a variable gives a list as one string.
Listed = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


class Strict(BaseModel):
    """A misspelt field must not pass for a default."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


def _assignments(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if any(entry.count("=") != 1 for entry in value.split(",")):
        raise ValueError("should be as in OURS=YOURS or NAME=WEIGHT, with commas between several")
    return dict(entry.split("=") for entry in value.split(","))


# A flag gives a table as one string.
Assigned = BeforeValidator(_assignments)


class FileOptions(Strict):
    columns: Annotated[dict[str, str], Assigned] = Field(default_factory=dict)
    """Which of your columns stands for each of ours, as prompt=question. With system=, yours is not read."""


class ExportOptions(Strict):
    sft: Path | None = None
    """Write each prompt's best completion here, for TRL's SFTTrainer."""
    keep: Literal["best", "all"] = "best"
    """For --sft: the best of a prompt's acceptable completions, or all of them."""
    preferences: Path | None = None
    """Write each prompt's best and worst completions here, for TRL's DPOTrainer."""
    min_score: FiniteFloat | None = None
    """The least score of an acceptable completion. Default: 1 for a rule that checks answers, 0.5 for a probability."""
    min_margin: FiniteFloat = Field(0, ge=0)
    """For --preferences: by how much the best must beat the worst. A tie never gives a row."""

    @model_validator(mode="after")
    def _check_used(self) -> Self:
        given = self.model_fields_set
        if "keep" in given and not self.sft:
            raise ValueError("--keep does nothing without --sft")
        if "min_margin" in given and not self.preferences:
            raise ValueError("--min-margin does nothing without --preferences")
        if "min_score" in given and not self.files:
            raise ValueError("--min-score does nothing without --sft or --preferences")
        return self

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.sft, self.preferences) if file]


class ScoreOptions(Strict):
    """The options of a request. One that is left out takes the reward's default."""

    aggregate: Aggregate | None = None
    """How token or step scores become one score. Default: min for a prm, else last."""
    normalize: Literal["none", "group", "batch"] | None = None
    """Add advantages, among the completions of one prompt or over the whole request."""
    truncate: Truncate | None = None
    """What to cut from an item that is too long. Default: nothing, it is an error."""
    on_error: Literal["fail", "null"] | None = None
    """Whether a bad item fails the request (the default) or alone gets null."""
    on_empty: Literal["score", "error"] | None = None
    """Whether a completion of nothing but spacing is scored (the default) or is a bad item."""
    details: bool | None = None
    """Whether the reply has details for each item. Default: true."""
    step_separator: str | None = Field(None, min_length=1)
    """Where a string is split into steps. Default: the checkpoint's own, or a blank line."""
    reasoning: Literal["keep", "drop"] | None = None
    """Whether a model or a judge sees the reasoning (the default), or only the actions and the answer."""
    think_opened: bool | None = None
    """Whether the policy's template opens <think>, so that a completion with no </think> was cut off in reasoning."""


class RewardDefaults(ScoreOptions):
    """What can be set for one reward of any type, or by a flag for all."""

    failure_score: FiniteFloat | None = None
    """The score that a bad item gets, flagged and counted, unless its request sets on_error."""


class Recipe(Strict):
    """How a checkpoint is read, where its files do not say."""

    kind: Kind | None = None
    """What the head gives."""
    head: Annotated[tuple[str, ...], Listed, Field(min_length=1)] | None = None
    """The names of the head's linear layers among the weights, in order. A ReLU goes between them."""
    head_tokens: Annotated[tuple[str | int, ...], Listed, Field(min_length=1)] | None = None
    """For a language model: the tokens, as text or ids, whose next-token logits are the head's outputs."""
    classes: Annotated[tuple[StepClass, ...], Listed] | None = None
    """A prm's classes, or those of a bt with two labels, in the order of its outputs."""
    rendering: Rendering | None = None
    """How prompt and completion were put together in training."""
    add_bos: bool | None = None
    """Whether training put a BOS token before the rendered text."""
    system: str | None = None
    """The system message for a prompt that has none."""
    ending: str | None = None
    """For a bt, text that closes the input unless it is there already."""
    strip_newlines: bool | None = None
    """For a bt, whether newlines at the input's end go, before the ending is added."""
    step_opener: str | None = None
    """The text between a prm's prompt and its first step."""
    step_marker: str | None = None
    """The text that followed each step when a prm was trained. Its last token is read."""
    step_joiner: str | None = None
    """The text between a step's marker and the next step."""
    encode_apart: bool | None = None
    """Whether a prm's steps and markers are tokenised each alone (the default) or as one text."""


class ModelOptions(Recipe):
    """What can be set for one model, or by a flag for all."""

    family: str | None = None
    """The known recipe to follow, for a checkpoint whose files do not show it."""
    standardize: bool | None = None
    """Use the scale that the checkpoint records. Default: only one from `rewardtrain calibrate`."""
    max_length: int | None = Field(None, gt=0)
    """The most tokens in an item. Default: the checkpoint's limit."""


class RewardFlags(ModelOptions, RewardDefaults):
    """Each applies to the rewards that have such a key, and whose table does not set it."""


class EngineOptions(Strict):
    device: str = "auto"
    """auto, cpu, cuda, cuda:N, or spread for a model that is too large for one GPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The products' precision. auto is float32 on a CPU, and on a GPU float16 where it is safe, else bfloat16."""
    quantize: Literal["int8"] | None = None
    """Trade exactness for speed, on a CPU. The error is measured at start and shown in /models."""
    batch_tokens: int | None = Field(None, gt=0)
    """The most distinct tokens in a batch. Default: by the device and its memory."""
    cache_mb: int | None = Field(None, ge=0)
    """Each backbone's prefix cache, in MiB. Default: by the device's memory, or on a CPU by the weights' size."""
    max_memory_mb: int | None = Field(None, gt=0)
    """The device memory for all weights, batches and caches. Default: the weights and half of the rest."""
    queue_tokens: int = Field(2**25, gt=0)
    """The most tokens that may wait for one backbone."""


class ServerOptions(EngineOptions):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on."""
    api_key: SecretStr | None = Field(None, min_length=1)
    """The bearer token that callers must send. Prefer the variable, since others can see a flag."""
    allow_anonymous: bool = False
    """Listen beyond loopback with no API key, for clients that cannot send one."""
    policy_tokenizer: str | None = None
    """The policy's folder or Hugging Face id, to read the text that OpenRLHF and slime send."""
    fronts: int | None = Field(None, ge=0, le=256)
    """Processes for HTTP and rendering, beside the engine's own. 0 keeps all in one. Default: by device and cores."""
    stuck_seconds: float = Field(300, gt=0)
    """A batch that takes longer marks the worker as stuck."""
    log_level: Literal["debug", "info", "warning"] = "info"
    """debug logs every request, and info those that fail."""
    record: Path | None = None
    """A folder in which to keep every scored rollout, with its text."""
    record_mb: int = Field(10_240, gt=0)
    """The most that those files may take, in MiB. The oldest are deleted first."""
    replicas: int | None = Field(None, gt=0)
    """Run on Ray Serve, with this many replicas."""
    max_replicas: int | None = Field(None, gt=0)
    """On Ray, grow to this many under load."""
    replica_cpus: float = Field(1, ge=0)
    """On Ray, the CPUs for each replica."""
    replica_gpus: float = Field(1, gt=0)
    """On Ray, the GPUs for each replica, if it runs on GPUs."""
    max_body_mb: int = Field(64, gt=0)
    """The largest request body, in MiB."""
    queue_mb: int = Field(1024, gt=0)
    """The most request bodies held at once, in MiB."""


class Config(Strict):
    server: ServerOptions = ServerOptions()
    rewards: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each table is checked by the module of its type."""
    flags: RewardFlags = RewardFlags()
    file: Path | None = None
    """Where the tables in `from_file` came from. A reload reads them there again."""
    from_file: list[str] = Field(default_factory=list)

    def table_now(self, name: str) -> dict[str, Any]:
        if not self.file or name not in self.from_file:
            return self.rewards[name]
        tables = validated(_File, read_toml(self.file), self.file).rewards
        if name not in tables:
            raise SetupError(f"{self.file} no longer has the table rewards.{name}")
        return tables[name]


class _File(Strict):
    server: ServerOptions = ServerOptions()
    rewards: dict[str, dict[str, Any]] = Field(default_factory=dict)


def validated[M: BaseModel](model: type[M], values: object, source: object, under: str = "") -> M:
    """`under` is the key at which `values` stand in their source."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise SetupError(f"{source}: {describe(error.errors(), under)}") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def load_config(file: Path | None, models: list[str], flags: Mapping[str, Any]) -> Config:
    """Flags beat variables, which beat the file's [server] table. A reward's own table beats both."""
    config = validated(_File, read_toml(file) if file else {}, file)
    rewards = dict(config.rewards)
    for model in models:
        for name, reward in _named(model).items():
            if name in rewards:
                raise SetupError(f"two rewards are named {name!r}; name them apart with NAME=MODEL")
            rewards[name] = reward
    if not rewards:
        raise SetupError("nothing to serve: give a MODEL (try 'demo') or a --config file with rewards")
    server = config.server.model_dump() | _given(ServerOptions, flags)
    values: dict[str, Any] = {
        "server": server,
        "rewards": rewards,
        "flags": _given(RewardFlags, flags),
        "from_file": list(config.rewards),
    }
    if file and file.is_file():  # A pipe cannot be read again.
        values["file"] = file.absolute()
    return validated(Config, values, "settings")


def _given(model: type[BaseModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `model` that a flag or a variable sets."""
    given = {}
    for name in model.model_fields:
        value = flags.get(name, os.environ.get(ENV_PREFIX + name.upper()))
        if value is not None:
            given[name] = value
    if "://" in str(given.get("port")):  # Kubernetes sets this variable for a service that is named rewardserve.
        del given["port"]
    return validated(model, given, f"a flag or {ENV_PREFIX}* variable").model_dump(exclude_unset=True)


def _named(model: str) -> dict[str, dict[str, Any]]:
    """The rewards that one `[NAME=]MODEL` argument stands for."""
    name, equals, path = model.partition("=")
    if not equals or Path(model).exists():  # Sweeps make folders such as runs/lr=1e-5.
        name, path = model, model
        if Path(path).is_dir() and path != "demo":
            name = Path(os.path.abspath(path)).name  # noqa: PTH100 (resolve() would follow a link)
    if path != "demo":
        return {name: {"path": path}}
    heads = Path(__file__).parent / "demo"
    return {f"{name}-{kind}": {"path": str(heads / kind), "default": kind == "bt"} for kind in ("bt", "orm", "prm")}
