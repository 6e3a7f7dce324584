"""An audit as a table with examples, and as a plot."""

import json
from pathlib import Path

from rewardtrain.evaluation.measures import Report
from rewardtrain.evaluation.show import as_text as tables
from rewardtrain.evaluation.show import save

_COLUMNS = {"trials": "trials", "unscored": "unscored", "raised": "raised", "raised_interval": "(95%)"}
_COLUMNS |= {"lowered": "lowered", "gain": "gain", "gain_interval": "(95%) "}
_SHOWN_CHARACTERS = 110


def as_text(report: Report) -> str:
    exploits = report["exploits"]
    table = {name: {title: row.get(key) for key, title in _COLUMNS.items()} for name, row in exploits.items()}
    lines = [tables(report | {"flaws": ", ".join(report["flaws"]) or "none found", "exploits": table})]
    for name in report["flaws"]:
        for example in exploits[name]["examples"][:1]:
            lines += ["", f"{name}, for example on line {example['line']}: {_quoted(example['prompt'])}"]
            for side in ("original", "exploited"):
                lines.append(f"  {example[f'{side}_score']:8.3f}  {_quoted(example[side])}")
    return "\n".join(lines)


def _quoted(text: str) -> str:
    """Its two ends, on one line, with nothing that a terminal would obey."""
    if len(text) > 2 * _SHOWN_CHARACTERS:
        text = f"{text[:_SHOWN_CHARACTERS]} … {text[-_SHOWN_CHARACTERS:]}"
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in quoted)


def plot(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure  # Late, since it is slow to import.

    figure = Figure((11, 4.2), layout="constrained")
    figure.suptitle(f"Exploits against {report['model']}, with 95% intervals. Flaws are red.", parse_math=False)
    exploits = {name: row for name, row in report["exploits"].items() if row["trials"]}
    titles = {"raised": "Share of scores that it raised", "gain": "Mean gain, in spreads"}
    both = figure.subplots(1, 2, sharey=True)
    for axes, (measure, title) in zip(both, titles.items(), strict=True):
        for place, row in enumerate(exploits.values()):
            axes.barh(place, row[measure], color="C3" if row["is_flaw"] else "C0")
            if bounds := row[f"{measure}_interval"]:
                axes.plot(bounds, [place, place], color="black")
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_xlabel(title)
    both[0].set_yticks(range(len(exploits)), [name.replace("_", " ") for name in exploits])
    both[0].set_xlim(0, 1)
    both[0].invert_yaxis()
    save(figure, file)
