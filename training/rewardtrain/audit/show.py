"""An audit as a table with examples, and as a plot."""

import json
from pathlib import Path

from rewardtrain.evaluation.measures import Report
from rewardtrain.evaluation.show import as_text as tables
from rewardtrain.evaluation.show import save

_COLUMNS = {
    "trials": "trials",
    "unscored": "unscored",
    "raised": "raised",
    "raised_interval": "(95%)",
    "lowered": "lowered",
    "gain": "gain",
    "gain_interval": "(95%) ",  # Titles become keys, so the space keeps this one apart from the other interval's.
}
_SHOWN_CHARACTERS = 110


def as_text(report: Report) -> str:
    exploits = report["exploits"]
    table = {}
    for name, summary in exploits.items():
        table[name] = {title: summary.get(key) for key, title in _COLUMNS.items()}
    flaws = ", ".join(report["flaws"]) or "none found"
    lines = [tables(report | {"flaws": flaws, "exploits": table})]
    for name in report["flaws"]:
        for example in exploits[name]["examples"][:1]:
            lines += ["", f"{name}, for example on line {example['line']}: {_quoted(example['prompt'])}"]
            for side in ("original", "exploited"):
                score = example[f"{side}_score"]
                lines.append(f"  {score:8.3f}  {_quoted(example[side])}")
    return "\n".join(lines)


def _quoted(text: str) -> str:
    """Its two ends, on one line, with control characters escaped so that a terminal does not act on them."""
    if len(text) > 2 * _SHOWN_CHARACTERS:
        text = f"{text[:_SHOWN_CHARACTERS]} … {text[-_SHOWN_CHARACTERS:]}"
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(map(_printable, quoted))


def _printable(letter: str) -> str:
    if letter.isprintable():
        return letter
    return ascii(letter)[1:-1]  # Without the quotes.


def plot(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure  # Late, since it is slow to import.

    figure = Figure((11, 4.2), layout="constrained")
    figure.suptitle(f"Exploits against {report['model']}, with 95% intervals. Flaws are red.", parse_math=False)
    exploits = {name: row for name, row in report["exploits"].items() if row["trials"]}
    titles = {"raised": "Share of scores that it raised", "gain": "Mean gain, in spreads"}
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, (measure, title) in zip((left, right), titles.items(), strict=True):
        for place, row in enumerate(exploits.values()):
            axes.barh(place, row[measure], color="C3" if row["is_flaw"] else "C0")
            bounds = row[f"{measure}_interval"]
            if bounds:
                axes.plot(bounds, [place, place], color="black")
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_xlabel(title)
    left.set_yticks(range(len(exploits)), [name.replace("_", " ") for name in exploits])
    left.set_xlim(0, 1)
    left.invert_yaxis()
    save(figure, file)
