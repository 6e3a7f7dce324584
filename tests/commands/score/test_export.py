"""`rewardserve score --sft` and `--preferences`, and TRL's own trainers on what they write."""

import math

import pytest
from datasets import load_dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.support import tiny
from tests.support.files import read_rows, write_rows
from tests.support.real_templates import CLOCK, WEATHER, call, result, tokenizer_with, turn
from tests.support.servers import serving


@pytest.fixture(scope="module")
def rewards(tmp_path_factory, folders):
    (own := tmp_path_factory.mktemp("own") / "own.py").write_text("def stars(completion): return completion.count('*')")
    tables = {
        "stars": {"type": "python", "function": f"{own}:stars", "workers": 1},
        "math": {"type": "math", "workers": 1},
        "bt": {"path": folders["bt"], "max_length": 60, "failure_score": 99},
        "total": {"type": "sum", "weights": {"math": 1, "bt": 1}},
    }
    with serving(tables) as server:
        yield server


@pytest.fixture
def export(tmp_path, rewards, score_command):
    def export(rows, model, *more):
        files = {name: tmp_path / f"{name}.jsonl" for name in ("sft", "preferences")}
        for file in files.values():
            file.unlink(missing_ok=True)
        arguments = write_rows(tmp_path / "rows.jsonl", rows), "--url", rewards.url, "--model", model, *more
        status = score_command(*arguments, "--sft", files["sft"], "--preferences", files["preferences"])[0]
        if isinstance(status, str):
            return status
        best = [row["completion"][-1]["content"] for row in read_rows(files["sft"])]
        return best, [
            (row["chosen"][-1]["content"], row["rejected"][-1]["content"]) for row in read_rows(files["preferences"])
        ]

    return export


ROWS = [
    {"prompt": "q", "completion": "q*"},
    {"prompt": "r", "completions": ["r*", "r", "r*"]},
    {"prompt": [turn("user", "q")], "completion": "q***"},
    {"prompt": "s", "completions": ["s", "<think>****"]},
    {"prompt": "q", "system": "Be brief.", "completion": "brief**"},
    {"prompt": "t", "completions": ["t**", "**t"]},
    {"prompt": "q", "completion": "q"},
    {"prompt": "u"},
]


def test_the_best_all_past_a_threshold_and_a_least_margin(export):
    assert export(ROWS, "stars", "--min-score", 1) == (["q***", "r*", "brief**", "t**"], [("q***", "q"), ("r*", "r")])
    assert export(ROWS, "stars", "--min-score", 1, "--keep", "all", "--min-margin", 2) == (
        ["q***", "q*", "r*", "brief**", "t**", "**t"],
        [("q***", "q")],
    )


def test_a_wrong_answer_is_never_exported_by_default(export):
    rows = [{"prompt": str(n), "reference": n, "completions": ["It is 1.", "It is 2."]} for n in (2, 3)]
    assert export(rows, "math") == (["It is 2."], [("It is 2.", "It is 1.")])
    for model, *more in (["total"], ["stars"], ["bt", "--keep", "all"]):
        assert "give --min-score" in export(rows, model, *more)
    unread = [{"prompt": "?", "completions": ["~" * 99, "", "a"]}]
    assert export(unread, "bt")[0] == ["a"] and "would be exported unread" in export(
        unread, "bt", "--truncate", "completion"
    )
    assert export([{"prompt": "?", "completions": ["**", "*</think>a"]}], "stars", "--min-score", 1, "--think-opened")[
        0
    ] == ["<think>\n*</think>a"]


def test_a_continued_run_exports_all_its_rows(export, tmp_path):
    rows, arguments = [row | {"score": "own"} for row in ROWS], ("--min-score", 1, "--output", tmp_path / "out.jsonl")
    whole, scored = export(rows, "stars", *arguments), (tmp_path / "out.jsonl").read_text()
    (tmp_path / "out.jsonl").write_text(scored[: len(scored) // 2])
    assert export(rows, "stars", *arguments) == whole and (tmp_path / "out.jsonl").read_text() == scored
    assert export(rows, "stars", *arguments) == whole and len(whole[0]) == 4


def test_no_file_is_overwritten_and_no_flag_is_ignored(tmp_path, score_command):
    arguments = (file := write_rows(tmp_path / "rows.jsonl", ROWS)), "--model", "none"
    assert "never overwritten" in score_command(*arguments, "--sft", file)[0]
    assert "of their own" in score_command(*arguments, "--sft", tmp_path / "a", "--output", tmp_path / "a")[0]
    assert "does nothing without --preferences" in score_command(*arguments, "--min-margin", 1, "--sft", "a")[0]


@pytest.mark.filterwarnings("ignore:.pin_memory. argument is set")  # TRL's default, on a CPU.
def test_trls_trainers_take_the_files_as_they_are(export, tmp_path):
    asks_time = turn("assistant", tool_calls=[{"function": {"name": "clock", "arguments": {"zone": 2}}}])
    rows = [
        {"prompt": "2+2?", "completions": ["four*", "five"]},
        {
            "prompt": "Why?",
            "completions": [{"steps": ["One*", "Two"]}, ""],
            "chat_template_kwargs": {"enable_thinking": False},
        },
        {"prompt": "Time?", "completions": [[asks_time, result("9"), turn("assistant", "9*")], "No"], "tools": [CLOCK]},
        {
            "prompt": "Rain?",
            "completions": [[turn("assistant", "*", tool_calls=[call("Oslo")], reasoning="Look it up")], "No"],
            "tools": [WEATHER],
        },
    ]
    export(rows, "stars", "--min-score", 1)
    tokenizer = tokenizer_with("qwen3")
    path = tiny.save(tmp_path / "policy", head="causal", tokenizer=tokenizer, max_position_embeddings=4096)
    common = {"output_dir": tmp_path / "run", "max_steps": 1, "bf16": False, "max_length": None, "save_strategy": "no"}
    for name, trainer, config in (("sft", SFTTrainer, SFTConfig), ("preferences", DPOTrainer, DPOConfig)):
        data = load_dataset(
            "json", data_files=str(tmp_path / f"{name}.jsonl"), cache_dir=tmp_path / "cache", split="train"
        )
        run = trainer(
            AutoModelForCausalLM.from_pretrained(path),
            args=config(**common),
            train_dataset=data,
            processing_class=tokenizer,
        )
        assert 0 < run.train().training_loss < math.inf
        texts = [
            tokenizer.decode(row.get("input_ids") or row["prompt_ids"] + row["chosen_ids"]) for row in run.train_dataset
        ]
        assert len(texts) == 4 and "<tools>" not in texts[0] and "One*\n\nTwo" in texts[1]
        assert '"arguments": {"zone": 2}}' in texts[2] and '"arguments": {"city": "Oslo"}}' in texts[3]
        assert "Look it up" in texts[3] and "null" not in "".join(texts)
