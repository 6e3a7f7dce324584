"""What a finished run leaves beside its weights: its log, a plot of its curves, and a model card."""

import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rewardserve.model.formats.native import CARD_FILE
from rewardtrain.settings import Settings
from rewardtrain.start import Start

_CURVES = [("loss",), ("accuracy",), ("margin",), ("chosen", "rejected")]
_KINDS = {"bt": "A Bradley-Terry reward model", "orm": "An outcome reward model", "prm": "A process reward model"}


def write_card(
    folder: Path, start: Start, settings: Settings, facts: dict[str, str], history: list[dict[str, Any]]
) -> None:
    (folder / "log.json").write_text(json.dumps(history, indent=1), "utf-8")
    _plot(history, folder / "curves.png")
    last = {name: value for entry in history for name, value in entry.items()}
    names = [name for names in _CURVES for name in names]
    results = [
        f"| {name} | {_shown(last.get(name))} | {_shown(last.get(f'eval_{name}'))} |" for name in [*names, "ties"]
    ]
    # A card gets published, so it names local files without their folders.
    sources = {name: _public(getattr(settings, name)) for name in ("model", "data", "validation_data")}
    chosen = settings.model_dump(mode="json", exclude={"output"}) | sources
    stated = "\n".join(f"{name} = {json.dumps(value)}" for name, value in chosen.items() if value not in (None, {}, []))
    if start.held_out is not None:  # The service reads this line and the validation share, for `eval --held-out`.
        stated += f"\nheld_out_before = {start.held_out}"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", stated))])
    lines = [
        "---\nlibrary_name: transformers\ntags: [reward-model, rewardtrain]\n---\n",
        f"# {_KINDS[start.spec.kind]}\n\nServe it with `rewardserve serve FOLDER`.\n",
        *(f"- {name} {account}." for name, account in facts.items()),
        "\n| | Last training steps | Held-out prompts |\n|---|---|---|",
        *results,
        f"\n![Training curves](curves.png)\n\n## Data and settings\n\n{fence}\n{stated}\n{fence}\n",
    ]
    (folder / CARD_FILE).write_text("\n".join(lines), "utf-8")


def _public(source: str | None) -> str | None:
    return Path(source).name if source and Path(source).expanduser().exists() else source


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _plot(history: list[dict[str, Any]], file: Path) -> None:
    figure = Figure((13, 3), layout="constrained")
    for axes, names in zip(figure.subplots(1, len(_CURVES)), _CURVES, strict=True):
        for colour, name in enumerate(names):
            for key, label, style in (
                (name, name, {"alpha": 0.4}),
                (f"eval_{name}", f"{name}, held out", {"marker": "o"}),
            ):
                if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
                    axes.plot(*zip(*points, strict=True), color=f"C{colour}", label=label, **style)
        axes.set_xlabel("step")
        if axes.lines:
            axes.legend()
    figure.savefig(file, dpi=100)
