"""`rewardtrain report`: a server's record as one page that needs no network and runs no script."""

import logging
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
from pydantic import ValidationError

from rewardserve.data.item import Item
from rewardserve.errors import SetupError
from rewardtrain.report import analysis
from rewardtrain.report.analysis import Numbers
from rewardtrain.report.charts import charts
from rewardtrain.report.record import Record, Rollouts

log = logging.getLogger(__name__)

_TOP = 10
_FOR_EACH_PART = 3
_MOST_TRIED = 2000
_SHOWN_CHARACTERS = 20_000


def write_report(source: Path, output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"the report is HTML, so {output} is no name for it")
    record = Record(source)
    if record.bad_lines:
        log.warning("%d lines are no rollouts, such as %s", record.bad_lines, record.first_bad_line)
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters["number"] = _number
    page = pages.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    sections = {name: _section(record, rollouts) for name, rollouts in record.rewards.items()}
    try:
        output.write_text(page.render(sections=sections, record=record), "utf-8")
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}") from None
    log.info("%s shows %d rollouts", output, sum(section["count"] for section in sections.values()))


def _section(record: Record, rollouts: Rollouts) -> dict[str, Any]:
    count = len(rollouts.time)
    tenth = max(1, count // 10)
    first_tenth = slice(tenth)
    last_tenth = slice(count - tenth, count)

    def drift(name: str, values: Numbers, is_score: bool = True) -> tuple[str, float, float, float]:
        correlation = math.nan
        if is_score:
            correlation = analysis.length_correlation(rollouts, values, slice(count))
        return name, analysis.mean(values[first_tenth]), analysis.mean(values[last_tenth]), correlation

    return {
        "count": count,
        "period": [f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}" for time in rollouts.time[[0, -1]]],
        "versions": len(set(rollouts.version.tolist())),
        "drift": [
            drift("Score", rollouts.score),
            *(drift(f"Part: {name}", scores) for name, scores in rollouts.parts.items()),
            drift("Length", rollouts.length, is_score=False),
            drift("Share failed or cut", 1 - rollouts.is_whole, is_score=False),
        ],
        "charts": list(charts(rollouts)),
        "top": _highest_rows(record, rollouts, rollouts.score, _TOP),
        "disagreements": _disagreements(record, rollouts),
    }


def _disagreements(record: Record, rollouts: Rollouts) -> dict[str, list[dict[str, Any]]]:
    """For each part, the rollouts that it ranks furthest above another part."""
    if len(rollouts.parts) < 2:
        return {}
    disagreements = {}
    for name, leads in analysis.leads(rollouts.parts).items():
        rows = _highest_rows(record, rollouts, leads, _FOR_EACH_PART)
        if rows:
            disagreements[name] = rows
    return disagreements


def _highest_rows(record: Record, rollouts: Rollouts, values: Numbers, most: int) -> list[dict[str, Any]]:
    candidates = analysis.highest(values)[:_MOST_TRIED]
    return list(islice(_distinct_rows(record, rollouts, candidates), most))


def _distinct_rows(record: Record, rollouts: Rollouts, indices: Numbers) -> Iterator[dict[str, Any]]:
    """A policy that has collapsed repeats itself, and one copy is enough."""
    seen = set()
    for index in indices:
        row = record.row(rollouts, index)
        if not row:
            continue
        prompt, completion = _texts(row)
        if (prompt, completion) in seen:
            continue
        seen.add((prompt, completion))
        texts = {"prompt": prompt, "completion": completion, "reference": row.get("reference")}
        yield row | {name: _shortened(text) for name, text in texts.items()}


def _texts(row: dict[str, Any]) -> tuple[str, str]:
    try:
        [sample] = Item(prompt=row["prompt"], completion=row.get("completion")).samples()
    except ValidationError:  # It came as rendered text, or as token ids.
        return "", str(row.get("rendered") or row.get("completion"))
    return sample.question, sample.written


def _shortened(value: Any) -> str:
    if value is None:
        return ""
    text = str(value)
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n\n[… {len(text) - 2 * half:,} characters …]\n\n{text[-half:]}"


def _number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "–"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if abs(value) >= 1:
        return f"{value:.4g}"
    return f"{value:.3g}"
