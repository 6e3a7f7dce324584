"""However a preference is written, and in whatever file, a run learns the same from it."""

import csv
import gzip
import json
import logging
import random

import datasets
import pytest
from pytest import approx

from rewardserve.errors import SetupError
from rewardtrain import parallel
from rewardtrain.data.groups import grouped
from tests.support.files import write_rows
from tests.support.plain import Plain, chat
from tests.support.rows import one, ranking, read
from tests.support.shapes import ASKED, BEFORE, PAIR, SHAPES
from tests.support.training import history, softplus, train, weights


def save(folder, rows, suffix):
    file = folder / f"rows.{suffix}"
    if suffix == "csv":
        with file.open("w", newline="") as opened:
            writer = csv.DictWriter(opened, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            for row in rows:
                writer.writerow({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()})
    elif suffix == "jsonl.gz":
        file.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    elif suffix == "parquet":
        names = dict.fromkeys(name for row in rows for name in row)
        datasets.Dataset.from_list([names | row for row in rows]).to_parquet(file)
    else:
        write_rows(file, rows)
    return file


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_has_the_first_loss_of_its_pair_in_every_format(tmp_path, folders, shape):
    (prompt, rows), plain = SHAPES[shape], Plain(folders["bt"])
    first = history(train(tmp_path, "bt", folders["bt"], rows, epochs=1))[0]
    assert first["loss"] == approx(softplus(plain.score(prompt, "bad") - plain.score(prompt, "good")), abs=1e-4)
    expected, *others = (
        [ranking(row) for row in grouped(read(save(tmp_path, rows, suffix)))]
        for suffix in ("jsonl", "csv", "parquet", "jsonl.gz")
    )
    assert others == [expected] * 3


def test_rows_of_several_shapes_in_one_table(tmp_path):
    rows = [row for name in ("alpaca", "judgebench", "graded") for row in SHAPES[name][1]]
    rows = [row | {"label": str(row["label"])} if "label" in row else row for row in rows]
    expected, *others = (
        list(map(ranking, grouped(read(save(tmp_path, rows, x))))) for x in ("jsonl", "csv", "parquet")
    )
    assert others == [expected] * 2 and [pairs for _, pairs in expected] == [[("good", "bad")]] * 3 + [[]]


def test_tool_calls_are_the_same_from_structs_and_from_json_columns(tmp_path):
    def calling(name, **arguments):
        return [
            {
                "role": "assistant",
                "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
            }
        ]

    def tool(name, **properties):
        return [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}]

    rows = [
        {
            "prompt": "q",
            "chosen": calling("a", path="x/y"),
            "rejected": chat("q", "no")[1:],
            "tools": tool("a", path={"type": "string"}),
        },
        {
            "prompt": "r",
            "chosen": calling("b", n=2),
            "rejected": calling("b", n=3),
            "tools": tool("b", n={"default": 1}),
        },
    ]
    features = {"prompt": datasets.Value("string"), "chosen": datasets.List(datasets.Json())}
    features |= {"rejected": datasets.Json(), "tools": datasets.Json()}
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / "json.parquet")
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    files = [
        *(save(tmp_path, rows, x) for x in ("jsonl", "parquet", "csv")),
        tmp_path / "json.parquet",
        tmp_path / "saved",
    ]
    expected, *others = (
        [(row.tools, [each.replies for each in row.samples()]) for row in read(file)] for file in files
    )
    assert others == [expected] * 4 and expected[1][1][0][0]["tool_calls"][0]["function"]["arguments"] == {"n": 2}
    turn = {"from": "function_call", "value": '{"name": "b", "arguments": {"n": 2}}'}
    assert one(tmp_path, {"prompt": "r", "chosen": turn, "rejected": "no"}).samples()[0].replies == expected[1][1][0]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": None, "chosen": "It is four", "rejected": "It is five"}, "its prompt is empty"),
        ({"question": None, "completion": "a", "label": True}, "its question is empty"),
        ({"prompt": "q", "history": "We spoke.", **PAIR}, "history: should be messages"),
        ({"prompt": "q", "images": ["a.png"], **PAIR}, "it has images"),
        ({"prompt": "q", "completion": "a", "label": 4}, "--columns rating=label"),
        ({"messages": ASKED, "label": True}, "do not end with the assistant's reply"),
        ({"conversation_a": BEFORE, "conversation_b": BEFORE, "winner": "gpt-4"}, "winner: should be one of"),
    ],
)
def test_a_row_whose_meaning_is_unsure_is_named(tmp_path, row, words, suffix):
    with pytest.raises(SetupError, match=f"line [12]: .*{words}"):
        read(save(tmp_path, [row], suffix))


def test_a_column_can_be_left_out_or_be_something_else(tmp_path):
    row = {"prompt": "q", "system": "a model's name", "history": "text", **PAIR}
    assert one(tmp_path, row, columns="system=,history=").prompt == "q"
    assert one(tmp_path, row, columns="system=,prompt=history").prompt == "text"
    assert one(tmp_path, {"prompt": "q", "completion": "a", "label": 4}, columns="rating=label").ratings == [4]
    (file := tmp_path / "rows.csv").write_text(f'prompt,chosen,rejected\n"{ASKED}",a,b')
    with pytest.raises(SetupError, match="as Python prints them"):
        read(file)
    file.write_text(f'prompt,chosen,rejected,messages,notes\nq,a,b,"{ASKED}","{ASKED}"')
    assert read(file)[0].prompt == "q"
    file.write_text(f'messages,label\n"{BEFORE}",true')
    with pytest.raises(SetupError, match="which in a CSV file is JSON"):
        read(file)


def test_a_prompt_with_very_many_answers_is_dealt_into_rows_that_have_both_labels(tmp_path):
    rows = grouped(
        read(
            write_rows(
                tmp_path / "rows", [{"prompt": "Hi", "completion": str(n), "label": n < 100} for n in range(200)]
            )
        )
    )
    assert [len(row.completions) for row in rows] == [50] * 4 and all(row.preferences() for row in rows)
    assert sorted(int(each) + 1 for row in rows for each in row.completions) == list(range(1, 201))
    assert all(row.line_of(n) == int(each) + 1 for row in rows for n, each in enumerate(row.completions))


def test_workers_prepare_what_one_process_does(tmp_path, folders, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rewardtrain")
    rows = [{"prompt": f"Q{n // 3}", "completion": f"A{n}", "label": n % 3 == 0} for n in range(60)]
    random.Random(0).shuffle(rows)
    options = {"epochs": 1, "flip_labels": 0.3}
    alone = train(tmp_path, "bt", folders["base"], rows, output=tmp_path / "alone", **options)
    for name, value in (("_FEW", 4), ("_CHUNK", 3), ("usable_cores", lambda: 2)):
        monkeypatch.setattr(parallel, name, value)
    together = train(tmp_path, "bt", folders["base"], rows, **options)
    assert all(weight.equal(weights(alone)[name]) for name, weight in weights(together).items())
    assert caplog.text.count("training on 60 of 60 rows, as 40 pairs") == 2
    for bad, words in (({"label": "maybe"}, "label: should be"), ({"completion": "\ud83d"}, "the text has a lone")):
        with pytest.raises(SetupError, match=f"line 61: {words}"):
            train(tmp_path, "bt", folders["base"], [*rows, rows[0] | bad], output=tmp_path / "bad")
