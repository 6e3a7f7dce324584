"""The rules on public data, through a server: `python -m benchmarks.rules --humaneval FILE ...`."""

import argparse
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rewardserve.config import Config
from rewardserve.data.tables import read_table
from rewardserve.processes.private import private_server

Row = dict[str, Any]
Case = tuple[str, Row, int]
"""What is checked, an item, and its right score."""


def humaneval(rows: list[Row]) -> Iterator[Case]:
    """Also for HumanEval+, in HumanEval's form."""
    for row in rows:
        item = {"prompt": row["prompt"], "reference": row["test"]}
        yield "solutions", item | {"completion": row["prompt"] + row["canonical_solution"]}, 1
        yield "pass", item | {"completion": row["prompt"] + "    pass"}, 0


def mbpp(rows: list[Row]) -> Iterator[Case]:
    for row in rows:
        item = {"prompt": row["prompt"], "reference": json.dumps(row)}
        blank = "".join(f"def {name}(*arguments): pass\n" for name in re.findall(r"def +(\w+)", row["code"]))
        yield "solutions", item | {"completion": row["code"]}, 1
        yield "pass", item | {"completion": blank}, 0


def math500(rows: list[Row]) -> Iterator[Case]:
    for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
        item = {"prompt": row["problem"], "completion": row["solution"]}
        yield "its own answer", item | {"reference": row["answer"]}, 1
        if other["answer"] != row["answer"]:
            yield "the next problem's answer", item | {"reference": other["answer"]}, 0


def gsm8k(rows: list[Row]) -> Iterator[Case]:
    for row in rows:
        for attempt in (value for value in row.values() if isinstance(value, dict)):
            item = {"prompt": row["question"], "completion": attempt["solution"], "reference": row["ground_truth"]}
            yield "model solutions", item, int(attempt["is_correct"])


SETS: dict[str, tuple[str, Callable[[list[Row]], Iterator[Case]]]] = {
    "humaneval": ("tests", humaneval),
    "mbpp": ("tests", mbpp),
    "math500": ("math", math500),
    "gsm8k": ("math", gsm8k),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SETS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    files = {name: file for name, file in vars(parser.parse_args()).items() if file}
    with private_server(Config(rewards={SETS[name][0]: {"type": SETS[name][0]} for name in files})) as client:
        for name, file in files.items():
            rule, make_cases = SETS[name]
            cases = list(make_cases([record.values for record in read_table(file, [])]))
            for check in dict.fromkeys(case[0] for case in cases):
                items, right = zip(*(case[1:] for case in cases if case[0] == check), strict=True)
                began = time.perf_counter()
                scores = client.score_items(items, model=rule, on_error="null").scores
                off = [number for number, score in enumerate(scores) if score != right[number]]
                seconds = time.perf_counter() - began
                print(f"{name}, {check}: {len(items) - len(off)} of {len(items)} in {seconds:.1f} s; not {off}")


if __name__ == "__main__":
    main()
