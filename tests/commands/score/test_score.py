"""`rewardserve score`."""

import csv
import fcntl
import hashlib
import json
import random
import statistics

import numpy as np
import pyarrow.parquet
import pytest
from pytest import approx

from rewardserve.data.tables import keyed
from rewardtrain.data import to_row
from tests.support.files import read_rows, write_rows
from tests.support.plain import Plain, chat
from tests.support.servers import serving
from tests.support.shapes import SHAPES


@pytest.fixture(scope="module")
def plain(folders):
    return Plain(folders["bt"])


def test_scoring_a_file_keeps_every_row_and_column(tmp_path, folders, plain, score_command):
    rows = [{"id": 1, "prompt": "?", "completions": ["4", "5", "~" * 600], "scores": "own"}, {"prompt": "?"}]
    rows.append({"Prompt": "?", "completion": "4"})
    (file := tmp_path / "rows.jsonl").write_text("\n\n".join([*map(json.dumps, rows), "{oops"]))
    status, out, err = score_command(file, "--model", folders["bt"], "--device", "cpu")
    group, lacking, single, broken = map(json.loads, out.splitlines())
    expected = [plain.score("?", "4"), plain.score("?", "5")]
    assert status == 1 and [f"line {n}: " in err for n in (1, 3, 5, 7)] == [True, True, False, True]
    assert group.items() >= rows[0].items() and group["new_scores"] == approx([*expected, None], abs=1e-4)
    assert group["best"] == "45"[int(np.argmax(expected))] and "completion 2: it has" in group["error"]
    assert single["score"] == approx(expected[0], abs=1e-4) and "error" in lacking and "error" in broken


def test_an_interrupted_file_is_continued_and_no_other_is_touched(tmp_path, server, score_command):
    (file := tmp_path / "rows.jsonl").write_text(
        "".join(f'{{"prompt": "{n}", "completion": "é"}}\n' for n in range(300))
    )
    arguments = file, "--url", server.url, "--output", (output := tmp_path / "out.jsonl")
    assert not score_command(*arguments)[0]
    whole = output.read_text()
    output.write_text(whole[: len(whole) // 2])
    assert not score_command(*arguments)[0] and output.read_text() == whole
    assert "was scored by bt@" in score_command(*arguments, "--model", "orm")[0] and output.read_text() == whole
    before = file.read_text()
    assert "never overwritten" in score_command(*arguments[:-1], file)[0] and file.read_text() == before


def test_columns_of_other_names(tmp_path, server, plain, score_command):
    (file := tmp_path / "rows.csv").write_text('Question;My answers\n?;["4", "5"]')
    arguments = file, "--url", server.url, "--columns"
    status, out, _ = score_command(*arguments, "prompt=question,completions=My answers")
    assert not status and json.loads(out)["scores"] == approx([plain.score("?", "4"), plain.score("?", "5")], abs=1e-4)
    assert "lacks the column 'reply'" in score_command(*arguments, "prompt=question,completion=reply")[1]
    assert "no 'asked'; ours are" in score_command(*arguments, "asked=prompt")[0]
    assert "OURS=YOURS" in score_command(*arguments, "question")[0]


def test_files_as_people_save_them(tmp_path, server, plain, score_command):
    rows = [{"prompt": "a, b; c", "completion": 'say "4"\nnow'}, {"prompt": "?", "completion": "007"}]
    (tmp_path / "array.json").write_text(json.dumps(rows, indent=2), "utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for n, delimiter in enumerate(",;\t"):
        with (tmp_path / f"{n}.CSV").open("w", newline="", encoding="utf-8-sig") as file:
            lines = [["My prompts"], [], [" Prompt", "COMPLETION"], rows[0].values(), ["", ""], rows[1].values()]
            csv.writer(file, delimiter=delimiter).writerows(lines)
    (tmp_path / "spaced.csv").write_text('prompt, completion\n"a, b; c", "say ""4""\nnow"\n?, 007')
    for file in tmp_path.iterdir():
        status, out, _ = score_command(file, "--url", server.url)
        assert [json.loads(line)["score"] for line in out.splitlines()] == approx(
            [plain.score(**row) for row in rows], abs=1e-4
        )
        assert not status


def test_a_prompts_rows_are_one_group_wherever_they_lie(tmp_path, score_command):
    (own := tmp_path / "own.py").write_text("def longer(a, b): return 'A' if len(a) > len(b) else 'B'")
    rows = [{"prompt": str(n % 60), "completion": "~" * (2 + n * n % 241)} for n in range(240)]
    rows[0]["prompt"] = [{"role": "user", "content": "0"}]
    groups = [[len(row["completion"]) for row in rows[n % 60 :: 60]] for n in range(240)]
    order = random.Random(0).sample(range(240), 240)
    file = write_rows(tmp_path / "rows.jsonl", [{"n": n} | rows[n] for n in order])
    rewards = {
        "long": {"type": "length", "limit": 1, "normalize": "group"},
        "wins": {"type": "pairwise", "function": f"{own}:longer", "concurrency": 1},
        "total": {"type": "sum", "weights": {"wins": 1}},
    }
    with serving(rewards) as server:
        for model in ("long", "total"):
            arguments = file, "--url", server.url, "--model", model, "--output", (output := tmp_path / f"{model}.jsonl")
            assert not score_command(*arguments)[0]
            whole = output.read_text()
            output.write_text(whole[: len(whole) // 2])
            assert not score_command(*arguments)[0] and output.read_text() == whole
    for row, judged in zip(read_rows(tmp_path / "long.jsonl"), read_rows(tmp_path / "total.jsonl"), strict=True):
        own_length, group = len(row["completion"]), groups[row["n"]]
        assert row["advantage"] == approx((statistics.mean(group) - own_length) / (statistics.stdev(group) + 1e-4))
        assert judged["score"] == approx((sum(own_length > n for n in group) + (group.count(own_length) - 1) / 2) / 3)


def test_a_second_run_on_one_output_is_refused(tmp_path, server, score_command):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "completion": "4"}])
    with (output := tmp_path / "out.jsonl").open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in score_command(file, "--url", server.url, "--output", output)[0]
    assert output.read_text() == ""


def test_an_output_that_was_never_scored_is_refused_at_its_first_line(tmp_path, server, score_command):
    rows = [{"prompt": "a", "completion": "b"}]
    file, output = write_rows(tmp_path / "rows.jsonl", rows), write_rows(tmp_path / "out.jsonl", rows)
    assert "line 1 of" in score_command(file, "--url", server.url, "--output", output)[0]


@pytest.mark.parametrize("shift", [0, 0.01])
def test_rows_of_another_fingerprint_are_kept_only_if_their_scores_hold(tmp_path, server, plain, score_command, shift):
    rows = [{"prompt": "?", "completion": str(n)} for n in range(6)]
    # As 0.1.0 wrote it, whose fingerprint was of the weights alone.
    options = {"details": False, "on_error": "null", "fingerprint": "0123456789abcdef"}
    digest = hashlib.sha256(json.dumps([options, {}], sort_keys=True).encode()).hexdigest()[:6]
    done = [row | {"score": plain.score(**row), "scored_by": f"bt@0123456789abcdef/{digest}"} for row in rows[:3]]
    done[-1]["score"] += shift
    file, output = write_rows(tmp_path / "rows.jsonl", rows), write_rows(tmp_path / "out.jsonl", done)
    status = score_command(file, "--url", server.url, "--output", output)[0]
    if shift:
        assert "gives line 3 another score" in status and read_rows(output) == done
    else:
        assert not status and read_rows(output)[:3] == done
        assert [row["score"] for row in read_rows(output)] == approx([plain.score(**row) for row in rows], abs=1e-4)


def test_conversations_pairs_and_the_columns_that_change_a_prompt(tmp_path, server, plain, score_command):
    earlier, system = chat("Hello", "Hi"), [{"role": "system", "content": "Be brief."}]
    asked = [*earlier, {"role": "user", "content": "?"}]
    shapes = [
        {"messages": chat(asked, "4")},
        {"conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": "4"}], "history": earlier},
        {"messages": asked, "completion": "4"},
        {"instruction": "?", "history": [["Hello", "Hi"]], "chosen": "4", "rejected": "5"},
        {"chosen": chat(asked, "4"), "rejected": chat(asked, "5")},
        {"prompt": asked, "system": "Be brief.", "completion": "4"},
        {"prompt": None, "chosen": "It is 4", "rejected": "It is 5"},
        {"messages": asked},
    ]
    arguments = write_rows(tmp_path / "rows.jsonl", shapes), "--url", server.url, "--model", "bt"
    rows = list(map(json.loads, score_command(*arguments)[1].splitlines()))
    four, five = (plain.score(asked, each) for each in "45")
    assert [row["score"] for row in rows[:3]] == approx([four] * 3, abs=1e-4)
    assert rows[3]["scores"] + rows[4]["scores"] == approx([four, five] * 2, abs=1e-4)
    assert rows[5]["score"] == approx(plain.score(system + asked, "4"), abs=1e-4)
    assert [row["error"] for row in rows[6:]] == [
        "its prompt is empty",
        "its messages do not end with the assistant's reply",
    ]
    without = json.loads(score_command(*arguments, "--columns", "system=")[1].splitlines()[5])
    assert without["score"] == approx(four, abs=1e-4) and without["system"] == "Be brief."


def test_a_parquet_row_is_scored_as_it_was_meant_and_written_as_it_is_stored(tmp_path, server, score_command):
    calls = [[{"function": {"name": "f", "arguments": arguments}}] for arguments in ({"a": 1}, {"b": 2})]
    rows = [{"prompt": "?", "completion": [{"role": "assistant", "tool_calls": each}]} for each in calls]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    scored = list(
        map(json.loads, score_command(tmp_path / "rows.parquet", "--url", server.url, "--model", "bt")[1].splitlines())
    )
    assert [row["score"] for row in scored] == approx(server.scores(model="bt", items=rows), abs=1e-4)
    assert [row["completion"] for row in scored] == table["completion"].to_pylist()


STEPS = {"steps": ["2+2=4", "So 4."]}
OTHER_SHAPES = [
    ({"prompt": "q", "response": "a"}, ["a"]),
    ({"instruction": "q", "input": "", "output": "a"}, ["a"]),
    ({"question": "q", "response": "a", "answer": "#### 4", "ground_truth": "4"}, ["a"]),
    ({"question": "q", "answer": "2+2\n#### 4"}, ["2+2\n#### 4"]),
    ({"question": "q", "answer": "a"}, ["a"]),
    ({"messages": chat("q", "a"), "answer": "4"}, ["a"]),
    ({"prompt": "q", "completions": STEPS["steps"], "labels": [True, False]}, [STEPS]),
    ({"problem": "q", "label": -1, **STEPS}, [STEPS]),
    ({"input": "q", "mistake_index": None, "answer": "4", "target": "4", **STEPS}, [STEPS]),
    ({"instruction": "q", "completions": [{"response": x, "overall_score": 1} for x in "ab"]}, ["a", "b"]),
    ({"input": "q", "output_1": "a", "output_2": "b", "label": 2}, ["a", "b"]),
    ({"question": "q", "ground_truth": "4", "x": {"solution": "a", "is_correct": False}}, ["a"]),
    (
        {"question": {"problem": "q"}, "label": {"steps": [{"completions": [{"text": "a", "rating": 1}]}]}},
        [{"steps": ["a"]}],
    ),
]


def test_every_shape_that_training_reads_is_scored(tmp_path, server, score_command):
    rows = [row for row, _ in OTHER_SHAPES] + [row for _, own in SHAPES.values() for row in own]
    rows.append({"prompt": "q", "completion": None, "answer": "4"})
    file = write_rows(tmp_path / "rows.jsonl", rows)
    *scored, lacking = map(json.loads, score_command(file, "--url", server.url, "--model", "bt")[1].splitlines())
    items = [{"prompt": "q", "completions": completions} for _, completions in OTHER_SHAPES]
    trained_on = [to_row(keyed(row), 1) for row in rows[len(items) : -1]]
    items += [row.model_dump(include={"prompt", "completions"}, exclude_none=True) for row in trained_on]
    for row, item in zip(scored, items, strict=True):
        found = row.get("scores") or [row.get("new_score", row.get("score"))]
        assert found == approx(server.scores(model="bt", **item), abs=1e-4), row
    assert "either completion or" in lacking["error"]
