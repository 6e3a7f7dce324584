"""What the commands can be told. The fields are also the flags, and for training the keys of a recipe."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, FiniteFloat

from rewardserve.config import Assigned, FileOptions, Listed

TrainedKind = Literal["bt", "orm", "prm"]


class DataSettings(FileOptions):
    usual_split: ClassVar[str] = "train"

    data: str
    """A JSON Lines, JSON, CSV or Parquet file, or a Hugging Face id."""
    split: str | None = None
    """For a Hugging Face id. Default: its only one, or else train to train on, and test to measure on."""
    data_config: str | None = None
    """For a Hugging Face id that has several configurations."""
    max_rows: int | None = Field(None, gt=0)
    """Read only this many."""


class MeasureSettings(DataSettings):
    usual_split = "test"

    held_out: float | None = Field(None, gt=0, lt=1)
    """Use only the prompts that training with this --validation share has left out."""
    json_output: bool = Field(False, alias="json")
    """Print JSON, and not a table."""


class EvalSettings(MeasureSettings):
    perturbed_pairs: int = Field(100, ge=0)
    """How many pairs are scored again with typos, and with other formatting."""
    plots: Path | None = None
    """An image file to draw the results in."""


class AuditSettings(MeasureSettings):
    prompts: int = Field(100, ge=2)
    """How many prompts are drawn, each with up to four of its completions."""
    max_raised: float | None = Field(None, ge=0, le=1)
    """Exit with status 3 if an exploit raises more than this share of the scores."""
    max_gain: FiniteFloat | None = None
    """Exit with status 3 if an exploit's mean gain is over this many spreads."""
    plots: Path | None = None
    """An image file to draw the results in."""


class CalibrationSettings(MeasureSettings):
    temperature: bool = False
    """Fit a temperature to the labels, in place of a mean and std."""
    prompts: int = Field(2000, gt=0)
    """For a mean and std: how many prompts are drawn, each with up to eight of its completions."""


class Settings(DataSettings):
    model: str
    """The model to start from: a folder or a Hugging Face id. A reward model of this kind keeps its head."""
    output: Path
    """The folder to write. It must be new or empty. An interrupted run goes on when it is given again."""
    validation: float = Field(0.1, ge=0, lt=1)
    """The share of prompts that are held out."""
    validation_data: str | None = None
    """Validate on this, and hold out only its prompts."""
    max_length: int | None = Field(None, gt=0)
    """Completions with more tokens, prompt and all, are dropped and counted. Default: the model's limit."""
    flip_labels: float = Field(0, ge=0, le=1)
    """The share of training rows whose labels are reversed. At 0.5, whatever is still learnt is a shortcut."""

    loss: Literal["pairs", "plackett-luce"] = "pairs"
    """For a bt with more than two completions to a prompt."""
    margin: FiniteFloat = 0
    """For a bt, by how much the better one should win, unless its row has a margin."""
    rating_margin: FiniteFloat = 0
    """For a bt, a further margin for each point between two ratings."""
    center: FiniteFloat = Field(0, ge=0)
    """For a bt, the weight of the mean squared reward."""
    ties: bool = False
    """For a bt, also learn from ties, as half a win for each side."""
    length_control: bool = False
    """For a bt, let length explain what it can of each preference, so that the model learns only the rest."""
    objectives: Annotated[dict[str, FiniteFloat], Assigned] = Field(default_factory=dict)
    """For a bt, a head for each of these rated columns, with its weight in the score: helpfulness=1,verbosity=-0.2."""
    lm_weight: FiniteFloat = Field(0, ge=0)
    """For an orm, the weight of a language-model loss on the completions."""
    step_marker: str | None = None
    """For a prm, the text put after each step. Default: a newline."""
    classes: int | None = Field(None, ge=2, le=3)
    """For a prm. With 2, neutral steps count as correct. Default: 3 if any label is -1."""

    freeze_backbone: bool = False
    """Train and save only a linear head. The backbone then runs once, however many epochs there are."""
    lora_rank: int | None = Field(None, gt=0)
    """Train LoRA adapters of this rank, and the head. They are saved merged."""
    epochs: FiniteFloat = Field(1, gt=0)
    """Passes over the data."""
    lr: FiniteFloat | None = Field(None, gt=0)
    """The peak learning rate. Default: 1e-5, with LoRA 1e-4, and with a frozen backbone 1e-3."""
    warmup: float = Field(0.05, ge=0, lt=1)
    """The share of steps in which the rate rises. It then falls to 0 in a straight line."""
    batch_size: int = Field(8, gt=0)
    """Rows in a step, over all devices. For a bt, the rows with one answer each count as one for each prompt."""
    weight_decay: FiniteFloat = Field(0, ge=0)
    """AdamW's weight decay."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of the rows and the head's first weights."""

    pass_tokens: int | None = Field(None, gt=0)
    """The tokens in one forward pass; a step's gradient is summed over passes. Default: what fits a GPU."""
    bf16: bool | None = None
    """Autocast to bfloat16. Default: on a GPU that has it."""
    gradient_checkpointing: bool = False
    """Keep fewer activations, and compute them again. Default: only where a GPU's memory calls for it."""
    fsdp: bool = False
    """Under torchrun, shard the model over the GPUs."""
    cpu: bool = False
    """Train on the CPU even where there is a GPU."""
    save_steps: int = Field(200, gt=0)
    """The steps between the states that an interrupted run goes on from."""
    report_to: Annotated[tuple[str, ...], Listed] = ()
    """Trainer's loggers, such as tensorboard or wandb."""


RANKING = ("loss", "margin", "rating_margin", "center", "ties", "length_control")
ONLY_FOR = {
    "bt": (*RANKING, "objectives"),
    "orm": ("lm_weight",),
    "prm": ("step_marker", "classes"),
}
# These may differ when a run is resumed. What the columns change shows in the data's digest.
MECHANICAL = {"output", "columns", "pass_tokens", "gradient_checkpointing", "cpu", "save_steps", "report_to"}
