"""A report as tables, and as plots."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rewardserve.errors import SetupError
from rewardtrain.evaluation.measures import Report

_MOST_LISTED = 20


def as_text(report: Report) -> str:
    return "\n".join(_lines(report, ""))


def _lines(section: Report, indent: str) -> Iterator[str]:
    tabular = {name: row for name, row in section.items() if isinstance(row, dict) and indent}
    if tabular:
        cells = [
            ["", *next(iter(tabular.values()))],
            *([name, *map(_cell, row.values())] for name, row in tabular.items()),
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for name, *values in cells:
            yield indent + "  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])])
    for name, value in section.items():
        if name in tabular:
            continue
        if isinstance(value, dict):
            yield from ["", name, *_lines(value, "  ")]
        elif name == "bins":
            yield from _lines({f"bin {n}": row for n, row in enumerate(value, start=1)}, indent)
        else:
            yield f"{indent}{name.replace('_', ' '):<{32 - len(indent)}}{_cell(value)}"


def _cell(value: Any) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _MOST_LISTED} more" if len(value) > _MOST_LISTED else ""
        return ", ".join(map(str, value[:_MOST_LISTED])) + more or "none"
    if isinstance(value, tuple):
        return " to ".join(map(_cell, value))
    return f"{value:.3f}" if isinstance(value, float) else "-" if value is None else str(value)


def plot(reports: list[Report], file: Path) -> None:
    from matplotlib.figure import Figure  # Late, since it is slow to import.

    figure = Figure((13, 3.6 * len(reports)), layout="constrained")
    for report, row in zip(reports, figure.subplots(len(reports), 3, squeeze=False), strict=True):
        _draw(report, *row)
    save(figure, file)


def save(figure: Any, file: Path) -> None:
    try:
        figure.savefig(file, dpi=100)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot write {file}: {error}") from None


def _draw(report: Report, accuracy: Any, best: Any, calibration: Any) -> None:
    accuracy.set_ylabel(report["model"], parse_math=False)
    bars = {name: report[name] for name in ("pairs", "outcomes", "steps") if name in report} | report.get("subsets", {})
    for place, row in enumerate(bars.values()):
        accuracy.barh(place, row["accuracy"], color="C0")
        accuracy.plot(row["interval"], [place, place], color="black")
    accuracy.set_yticks(range(len(bars)), list(bars), parse_math=False)
    if "length" in report:
        accuracy.axvline(report["length"]["longer_wins_accuracy"], color="C1", linestyle="--", label="longer wins")
    accuracy.set(title="Accuracy, with its 95% interval", xlim=(0, 1))
    by_n = report.get("best_of_n", {})
    for name in by_n.get("1", ()):
        best.plot(list(by_n), [row[name] for row in by_n.values()], marker="o", label=name)
    best.set(title="Best of N", xlabel="N", visible=bool(by_n))
    bins = report.get("calibration", {}).get("bins", [])
    calibration.plot([0, 1], [0, 1], color="grey", linestyle=":")
    calibration.plot([row["predicted"] for row in bins], [row["observed"] for row in bins], marker="o")
    calibration.set(title="Calibration", xlabel="predicted", ylabel="observed", visible=bool(bins))
    for axes in (accuracy, best):
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
