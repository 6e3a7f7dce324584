"""Real requests. Seed 0 takes each file's first rows, and each further seed takes the next ones."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

Body = dict[str, Any]
_SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


@cache
def _read(path: Path) -> list[Any]:
    with path.open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


@dataclass(frozen=True)
class Rows:
    data: Path
    seed: int

    def take(self, file: str, count: int, skip: int = 0) -> list[Any]:
        rows = _read(self.data / f"{file}.jsonl")
        return [rows[(skip + self.seed * count + n) % len(rows)] for n in range(count)]

    def worked_problems(self, skip: int) -> list[Any]:
        return _read(self.data / "processbench/gsm8k.jsonl")[(skip + self.seed) % 70 :: 70]


def chat_groups(rows: Rows) -> list[Body]:
    return [{"prompt": row["prompt"], "completions": row["completions"][:8]} for row in rows.take("llmfao/groups", 4)]


def math(rows: Rows, count: int = 6, skip: int = 0) -> list[Body]:
    problems = rows.take("gsm8k/example_model_solutions", count, skip)
    return [{"prompt": row["question"], "completions": [row[s]["solution"] for s in _SOLVERS]} for row in problems]


def long_rollouts(rows: Rows, count: int, width: int) -> list[Body]:
    """Each is twelve solutions, of about 1,500 tokens in all."""
    groups = math(rows, count * width * 3)
    texts = [text for group in groups for text in group["completions"]]
    rollouts = ["\n\n".join(texts[start :: count * width]) for start in range(count * width)]
    return [{"prompt": groups[n]["prompt"], "completions": rollouts[n::count]} for n in range(count)]


def _passages(row: Any) -> str:
    return "\n\n".join(" ".join(passage) for passage in row["passages"])


def long_prompt(rows: Rows) -> list[Body]:
    return [
        {"prompt": f"{_passages(row)}\n\n{row['question']}", "completions": [row[f"prediction {n}"] for n in "1234"]}
        for row in rows.take("qa-feedback/dev_feedback", 3)
    ]


def pairs(rows: Rows) -> list[Body]:
    def turns(transcript: str) -> list[Body]:
        pieces = transcript.replace("\n\nHuman: ", "\0user\0").replace("\n\nAssistant: ", "\0assistant\0").split("\0")
        return [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]

    sides = [(turns(row["chosen"]), turns(row["rejected"])) for row in rows.take("hh-rlhf/harmless_base_test", 12)]
    return [{"prompt": one[:-1], "completions": [one[-1]["content"], other[-1]["content"]]} for one, other in sides]


def unrelated(rows: Rows) -> list[Body]:
    return [{"items": [{"prompt": r["input"], "completion": r["output_1"]} for r in rows.take("llmbar/natural", 16)]}]


def step_search(rows: Rows) -> list[Body]:
    return [
        {"prompt": row["problem"], "completion": {"steps": row["steps"][: depth + 1]}}
        for row in rows.worked_problems(skip=0)
        for depth in range(len(row["steps"]))
    ]


def beam_search(rows: Rows) -> list[Body]:
    """Four beams a problem, each one step longer in every request. The steps are those of four real solutions."""
    bodies = []
    for group in math(rows, count=4, skip=600):
        beams = [solution.splitlines() for solution in group["completions"]]
        for depth in range(max(map(len, beams))):
            bodies.append({"prompt": group["prompt"], "completions": [{"steps": beam[: depth + 1]} for beam in beams]})
    return bodies


def many_groups(rows: Rows) -> list[Body]:
    return math(rows, count=16, skip=300)


def one_item_calls(rows: Rows) -> list[Body]:
    return [{"prompt": g["prompt"], "completion": each} for g in many_groups(rows) for each in g["completions"]]


def long_input(rows: Rows) -> list[Body]:
    documents = rows.take("qa-feedback/dev_feedback", 30, skip=200)
    text = "\n\n".join(map(_passages, documents))
    return [{"prompt": text, "completion": documents[-1]["gold"], "truncate": "prompt"}]


def passages_for_an_encoder(rows: Rows) -> list[Body]:
    return [
        {"prompt": row["question"], "completions": [" ".join(each)[:1000] for each in row["passages"]]}
        for row in rows.take("qa-feedback/dev_feedback", 48)
    ]


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    """Workloads of one family are averaged together."""
    kind: str
    requests: Callable[[Rows], list[Body]]
    callers: int = 1
    peers: bool = True


WORKLOADS = [
    Workload("chat groups", "sequence", "bt", chat_groups),
    Workload("math best-of-4", "sequence", "bt", math),
    Workload("long prompt", "sequence", "bt", long_prompt),
    Workload("pairs", "sequence", "bt", pairs),
    Workload("unrelated", "sequence", "bt", unrelated),
    Workload("per token, math", "token", "orm", math),
    Workload("per token, long prompt", "token", "orm", long_prompt),
    Workload("step search", "token", "prm", step_search),
    Workload("beam search, width 4", "other", "prm", beam_search),
    Workload("64 one-item callers", "other", "bt", one_item_calls, callers=64),
    Workload("the same as 16 groups", "other", "bt", many_groups, callers=16, peers=False),
    Workload("8,000 tokens", "other", "bt", long_input),
    Workload("encoder", "other", "encoder", passages_for_an_encoder),
]
