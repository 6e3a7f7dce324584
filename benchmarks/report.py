"""The table and the chart."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.load import Timing
from benchmarks.workloads import Workload
from rewardserve.model.scores import Values, error_within_groups

_COLOURS = {"plain": "#b5b5b5", "vLLM": "#e0a030", "ours": "#1f5fa8"}
_LABELS = {"plain": "plain transformers loop", "vLLM": "vLLM", "ours": "rewardserve"}


@dataclass
class Result:
    workload: Workload
    timings: dict[str, Timing] = field(default_factory=dict)
    prompts: list[str] = field(default_factory=list)
    """Of each score."""
    tokens: int = 0
    distinct: int = 0
    limit_seconds: float = 0
    peak_mb: float = 0

    def speed(self, one: str, other: str) -> float:
        """How many times as fast as `other`, or NaN where one of them did not run."""
        return self.seconds(other) / self.seconds(one)

    def seconds(self, name: str) -> float:
        return self.timings[name].seconds if name in self.timings else np.nan

    def scores(self, name: str) -> Values:
        return np.array([score for reply in self.timings[name].replies for score in reply["scores"]])

    def int8_error(self) -> float:
        """NaN where no prompt has two completions."""
        groups = defaultdict(list)
        for index, prompt in enumerate(self.prompts):
            groups[prompt].append(index)
        if "int8" not in self.timings or len(groups) == len(self.prompts):
            return np.nan
        return error_within_groups(self.scores("int8"), self.scores("ours"), groups.values())

    def cells(self) -> dict[str, str]:
        ours = self.timings["ours"]
        gap = np.abs(self.scores("ours") - self.scores("plain")).max() if "plain" in self.timings else np.nan
        return {
            "Workload": self.workload.name,
            "Tokens / distinct": f"{self.tokens:,} / {self.distinct:,}",
            **{f"{name}, s": f"{self.seconds(name):.1f}" for name in ("plain", "vLLM", "ours")},
            **{f"× {name}": f"{self.speed('ours', name):.2f}" for name in ("plain", "vLLM")},
            "Of limit": f"{self.limit_seconds / ours.seconds:.0%}",
            "p50 / p99, ms": f"{ours.percentile_ms(50):.0f} / {ours.percentile_ms(99):.0f}",
            "Peak MB": f"{self.peak_mb:.0f}",
            "Worst gap": f"{gap:.0e}",
            "int8, s": f"{self.seconds('int8'):.1f}",
            "int8 × vLLM": f"{self.speed('int8', 'vLLM'):.2f}",
            "int8 error": f"{self.int8_error():.3f}",
        }


def print_report(measurements: Iterable[Result]) -> list[Result]:
    results: list[Result] = []
    for result in measurements:
        cells = result.cells()
        if not results:
            print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
        print(f"| {' | '.join('' if cell == 'nan' else cell for cell in cells.values())} |", flush=True)
        results.append(result)
    print()
    for family in ("sequence", "token"):
        for one, other in [("ours", "plain"), ("ours", "vLLM"), ("int8", "plain"), ("int8", "vLLM")]:
            speeds = [result.speed(one, other) for result in results if result.workload.family == family]
            if speeds and not np.isnan(speeds).any():
                print(f"{family} rows, geometric mean: {one} is {geometric_mean(speeds):.2f} × {other}")
    return results


def draw(results: list[Result], path: Path) -> None:
    results = [result for result in results if "plain" in result.timings]
    figure = Figure(figsize=(11, 3), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(results))
    for n, (name, colour) in enumerate(_COLOURS.items()):
        speeds = [result.speed(name, "plain") for result in results]
        bars = axes.bar(places + 0.29 * (n - 1), speeds, 0.29, color=colour, label=_LABELS[name])
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.set_xticks(places, [textwrap.fill(result.workload.name, 11) for result in results], fontsize=9)
    axes.set_ylabel("Speed on a CPU, × the plain loop")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
