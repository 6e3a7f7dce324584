"""A report as tables, and as plots."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rewardserve.errors import SetupError
from rewardtrain.evaluation.measures import Report

_MOST_LISTED = 20
_LABEL_WIDTH = 32


def as_text(report: Report) -> str:
    return "\n".join(_lines(report, ""))


def _lines(section: Report, indent: str) -> Iterator[str]:
    """At the top, an entry that is a dict becomes a section. Within a section, such entries are the rows of a table."""
    rows = {}
    if indent:
        rows = {name: row for name, row in section.items() if isinstance(row, dict)}
    if rows:
        yield from _table(rows, indent)
    for name, value in section.items():
        if name in rows:
            continue
        if isinstance(value, dict):
            yield from ["", name, *_lines(value, "  ")]
        elif name == "bins":
            yield from _lines({f"bin {n}": row for n, row in enumerate(value, start=1)}, indent)
        else:
            label = indent + name.replace("_", " ")
            yield label.ljust(_LABEL_WIDTH) + _cell(value)


def _table(rows: dict[str, Report], indent: str) -> Iterator[str]:
    first_row = next(iter(rows.values()))
    lines = [["", *first_row]]
    for name, row in rows.items():
        lines.append([name, *map(_cell, row.values())])
    name_width, *widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        yield indent + "  ".join([name.ljust(name_width), *aligned])


def _cell(value: Any) -> str:
    if isinstance(value, list):
        listed = ", ".join(map(str, value[:_MOST_LISTED]))
        if len(value) > _MOST_LISTED:
            listed += f" and {len(value) - _MOST_LISTED} more"
        return listed or "none"
    if isinstance(value, tuple):
        return " to ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.3f}"
    if value is None:
        return "-"
    return str(value)


def plot(reports: list[Report], file: Path) -> None:
    from matplotlib.figure import Figure  # Late, since it is slow to import.

    figure = Figure((13, 3.6 * len(reports)), layout="constrained")
    for report, row in zip(reports, figure.subplots(len(reports), 3, squeeze=False), strict=True):
        accuracy, best_of_n, calibration = row
        _draw_accuracy(report, accuracy)
        _draw_best_of_n(report, best_of_n)
        _draw_calibration(report, calibration)
    save(figure, file)


def save(figure: Any, file: Path) -> None:
    try:
        figure.savefig(file, dpi=100)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot write {file}: {error}") from None


def _draw_accuracy(report: Report, axes: Any) -> None:
    axes.set_ylabel(report["model"], parse_math=False)
    bars = {name: report[name] for name in ("pairs", "outcomes", "steps") if name in report}
    bars |= report.get("subsets", {})
    for place, row in enumerate(bars.values()):
        axes.barh(place, row["accuracy"], color="C0")
        axes.plot(row["interval"], [place, place], color="black")
    axes.set_yticks(range(len(bars)), list(bars), parse_math=False)
    if "length" in report:
        axes.axvline(report["length"]["longer_wins_accuracy"], color="C1", linestyle="--", label="longer wins")
        axes.legend()
    axes.set(title="Accuracy, with its 95% interval", xlim=(0, 1))


def _draw_best_of_n(report: Report, axes: Any) -> None:
    by_n = report.get("best_of_n", {})
    for name in by_n.get("1", ()):
        axes.plot(list(by_n), [row[name] for row in by_n.values()], marker="o", label=name)
    axes.set(title="Best of N", xlabel="N", visible=bool(by_n))
    if axes.lines:
        axes.legend()


def _draw_calibration(report: Report, axes: Any) -> None:
    bins = report.get("calibration", {}).get("bins", [])
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.plot([row["predicted"] for row in bins], [row["observed"] for row in bins], marker="o")
    axes.set(title="Calibration", xlabel="predicted", ylabel="observed", visible=bool(bins))
