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
    stated = _stated_settings(start, settings)
    fence = _fence_for(stated)
    lines = [
        "---\nlibrary_name: transformers\ntags: [reward-model, rewardtrain]\n---\n",
        f"# {_KINDS[start.spec.kind]}\n\nServe it with `rewardserve serve FOLDER`.\n",
        *(f"- {name} {account}." for name, account in facts.items()),
        "\n| | Last training steps | Held-out prompts |\n|---|---|---|",
        *_result_rows(history),
        f"\n![Training curves](curves.png)\n\n## Data and settings\n\n{fence}\n{stated}\n{fence}\n",
    ]
    (folder / CARD_FILE).write_text("\n".join(lines), "utf-8")


def _result_rows(history: list[dict[str, Any]]) -> list[str]:
    latest: dict[str, Any] = {}
    for entry in history:
        latest |= entry
    plotted = [name for curve in _CURVES for name in curve]
    rows = []
    for name in [*plotted, "ties"]:
        training = _shown(latest.get(name))
        held_out = _shown(latest.get(f"eval_{name}"))
        rows.append(f"| {name} | {training} | {held_out} |")
    return rows


def _stated_settings(start: Start, settings: Settings) -> str:
    # A card gets published, so it names local files without their folders.
    sources = {name: _public(getattr(settings, name)) for name in ("model", "data", "validation_data")}
    chosen = settings.model_dump(mode="json", exclude={"output"}) | sources
    lines = [f"{name} = {json.dumps(value)}" for name, value in chosen.items() if value not in (None, {}, [])]
    if start.held_out is not None:  # The service reads this line and the validation share, for `eval --held-out`.
        lines.append(f"held_out_before = {start.held_out}")
    return "\n".join(lines)


def _fence_for(text: str) -> str:
    """A Markdown code fence that no run of backticks in `text` can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(3, longest_run + 1)


def _public(source: str | None) -> str | None:
    if source and Path(source).expanduser().exists():
        return Path(source).name
    return source


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _plot(history: list[dict[str, Any]], file: Path) -> None:
    figure = Figure((13, 3), layout="constrained")
    for axes, names in zip(figure.subplots(1, len(_CURVES)), _CURVES, strict=True):
        for index, name in enumerate(names):
            color = f"C{index}"
            _plot_curve(axes, history, name, color=color, label=name, alpha=0.4)
            _plot_curve(axes, history, f"eval_{name}", color=color, label=f"{name}, held out", marker="o")
        axes.set_xlabel("step")
        if axes.lines:
            axes.legend()
    figure.savefig(file, dpi=100)


def _plot_curve(axes: Any, history: list[dict[str, Any]], key: str, **style: Any) -> None:
    entries = [entry for entry in history if key in entry]
    if entries:
        axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], **style)
