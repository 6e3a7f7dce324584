"""The report's charts, each as an SVG image in a data URL."""

import base64
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from rewardtrain.report import analysis
from rewardtrain.report.analysis import Numbers
from rewardtrain.report.record import Rollouts

_MOST_SWAPS = 50


class Chart(NamedTuple):
    title: str
    url: str


def charts(rollouts: Rollouts) -> Iterator[Chart]:
    stretches = analysis.stretches(rollouts)
    times = _dates(np.array([rollouts.time[stretch].mean() for stretch in stretches]))
    _, firsts = np.unique(rollouts.version, return_index=True)
    swaps = _dates(rollouts.time[np.sort(firsts)[1 : _MOST_SWAPS + 1]])  # Where each version but the first begins.
    start, end = _dates(rollouts.time[[0, -1]] + [-1, 1])  # With a second to spare on each side.

    def chart(title: str, line: list[float], color: str, bands: list[tuple[float, float]] | None = None) -> Chart:
        figure = Figure((4.4, 2.4), layout="constrained")
        axes = figure.subplots()
        axes.plot(times, line, color=color, marker=".", markersize=4)
        if bands:
            low, high = np.array(bands).T
            axes.fill_between(times, low, high, color=color, alpha=0.15, linewidth=0)
        else:
            axes.set_ylim(-1.05, 1.05)
            axes.axhline(0, color="grey", linewidth=0.8)
        for swap in swaps:
            axes.axvline(swap, color="grey", linestyle="--", linewidth=0.8)
        _style(axes, start, end)
        return Chart(title, _as_url(figure))

    def over_time(title: str, values: Numbers, color: str) -> Chart:
        pieces = [values[stretch] for stretch in stretches]
        means = [analysis.mean(piece) for piece in pieces]
        bands = [analysis.band(piece) for piece in pieces]
        return chart(title, means, color, bands)

    yield over_time("Score", rollouts.score, "C0")
    if not np.isnan(rollouts.length).all():
        yield over_time("Length, in characters", rollouts.length, "C1")
        correlations = [analysis.length_correlation(rollouts, rollouts.score, stretch) for stretch in stretches]
        yield chart("Correlation of score with length", correlations, "C3")
    for name, scores in rollouts.parts.items():
        yield over_time(f"Part: {name}", scores, "C2")


def _dates(seconds: Numbers) -> Numbers:
    return (seconds * 1000).astype("datetime64[ms]")


def _style(axes: Any, start: Any, end: Any) -> None:
    axes.set_xlim(start, end)
    locator = AutoDateLocator(minticks=2, maxticks=7)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, show_offset=False))
    axes.spines[["top", "right"]].set_visible(False)


def _as_url(figure: Figure) -> str:
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "report"}):  # So that one record always gives the same file.
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
