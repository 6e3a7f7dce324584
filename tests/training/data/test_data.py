"""Each shape of labelled data, as the same kind of row."""

import json
import tomllib

import datasets
import pytest

from rewardserve.errors import SetupError
from rewardtrain.settings import Settings
from tests.support.files import write_rows
from tests.support.paths import ROOT
from tests.support.plain import chat
from tests.support.rows import one, ranking, read

ASKED = [{"role": "user", "content": "q"}]


def parts(text):
    return [
        {"role": role, "content": [{"type": "text", "value": said}], "loss_weight": 0}
        for role, said in [("user", "q"), ("assistant", text)]
    ]


def ultra(text, *ratings):
    return {
        "response": text,
        "overall_score": 10 - int(ratings[0]),
        "annotations": {str(n): {"Rating": r} for n, r in enumerate(ratings)},
    }


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"Prompt": ASKED, " CHOSEN": chat("q", "good")[1:], "rejected": chat("q", "bad")[1:]},
        {"chosen": chat("q", "good"), "rejected": chat("q", "bad")},
        {
            "prompt": "q",
            "chosen": chat("q", "good"),
            "rejected": chat("q", "bad"),
            "score_chosen": 8,
            "score_rejected": 3,
        },
        {"chosen": "\n\nHuman: q\n\nAssistant: good", "rejected": "\n\nHuman: q\n\nAssistant: bad"},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"chosen_messages": parts("good"), "rejected_messages": parts("bad")},
        {"input": "q", "output_1": "bad", "output_2": "good", "label": 2},
        {"prompt": "q", "completions": ["bad", "unrated", "good"], "scores": [0.1, None, 0.9]},
        {"prompt": "q", "completions": ["bad", "good"], "ranks": [1, 0]},
        {"instruction": "q", "completions": [ultra("bad", "2", "N/A"), ultra("good", "4", "3")]},
        {
            "question": "q",
            "ground_truth": "4",
            "x": {"is_correct": False, "solution": "bad"},
            "y": {"is_correct": True, "solution": "good"},
        },
    ],
)
def test_every_shape_of_a_preference(tmp_path, row):
    assert ranking(one(tmp_path, row)) == (ASKED, [("good", "bad")])


def test_implicit_prompts_ties_and_column_names(tmp_path):
    row = one(tmp_path, {"chosen": "The sky is blue", "rejected": "The sky is black"})
    assert (row.prompt, row.completions) == ("The sky is", [" blue", " black"])
    early = {
        side: f"\n\nHuman: q\n\nAssistant: {side}\n\nHuman: more\n\nAssistant: " for side in ("chosen", "rejected")
    }
    assert [len(each) for each in one(tmp_path, early).completions] == [3, 3]
    assert one(tmp_path, {"prompt": "q", "completions": list("abc"), "ratings": [1, 1, 0]}).preferences() == [
        (0, 2),
        (1, 2),
    ]
    assert not one(
        tmp_path, {"prompt": "q", "chosen": "a", "rejected": "b", "chosen-rating": 3, "rejected-rating": 3}
    ).preferences()
    own = {"Ask": "q", "better one": "good", "worse": "bad"}
    assert ranking(one(tmp_path, own, columns="prompt=ask,chosen=Better One,rejected=worse")) == (
        ASKED,
        [("good", "bad")],
    )
    with pytest.raises(SetupError, match=r"line 1: its columns, .* are no known shape"):
        one(tmp_path, own)


def test_step_shapes(tmp_path):
    row = one(
        tmp_path, {"id": "math-7", "problem": "q", "steps": list("abc"), "label": 1, "final_answer_correct": True}
    )
    assert (row.labels, row.first_wrong, row.label, row.subset) == ([[True, False, None]], 1, [True], "math")
    assert one(tmp_path, {"input": "q", "steps": list("ab"), "mistake_index": None}).labels == [[True, True]]
    graded = {"problem": "q", "steps": ["a"], "label": -1, "final_answer_correct": True, "target": "4"}
    assert one(tmp_path, graded).label == [True]
    steps = [
        {
            "completions": [{"text": "a", "rating": -1}, {"text": "b", "rating": 0}],
            "human_completion": None,
            "chosen_completion": 1,
        },
        {"completions": [{"text": "c", "rating": None}], "human_completion": {"text": "d"}, "chosen_completion": None},
        {"completions": [{"text": "e", "rating": -1}], "human_completion": None, "chosen_completion": None},
    ]
    row = one(tmp_path, {"question": {"problem": "q"}, "label": {"steps": steps}})
    assert ["".join(each.steps) for each in row.completions] == ["a", "b", "bd", "bde"]
    assert row.labels == [["wrong"], ["neutral"], [None, "correct"], [None, None, "wrong"]]


def test_gsm8k_gets_a_negative_that_differs_in_its_result_alone(tmp_path):
    row = one(tmp_path, {"question": "q", "answer": "First 72.\nSo 172+72.5 = <<72>>72.\n#### 72"})
    wrong = row.completions[1].rpartition(" ")[2]
    assert wrong != "72" and row.completions[1] == f"First 72.\nSo 172+72.5 = <<{wrong}>>{wrong}.\n#### {wrong}"
    assert row.label == [True, False]


def test_every_kind_of_source_gives_the_same_rows(tmp_path):
    rows = [{"prompt": f"q{n}", "completions": ["a", "b;c"], "labels": [True, None]} for n in range(3)]
    expected = [row.model_dump(exclude={"line"}) for row in read(write_rows(tmp_path / "rows.jsonl", rows))]
    table = datasets.Dataset.from_list(rows)
    (tmp_path / "hub").mkdir()
    table.to_parquet(tmp_path / "hub/train.parquet")
    table.select([0]).to_parquet(tmp_path / "hub/test.parquet")
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    lines = [f'q{n};"[""a"", ""b;c""]";[true, null]' for n in range(3)]
    (tmp_path / "rows.csv").write_text("\r\n".join(["Steps, 2026", "Prompt;Completions;Labels", *lines, ";;"]))
    for source in ("hub", "hub/train.parquet", "saved", "rows.json", "rows.csv"):
        assert [row.model_dump(exclude={"line"}) for row in read(tmp_path / source)] == expected
    assert len(read(tmp_path / "hub", split="test")) == 1
    with pytest.raises(SetupError, match="has the splits train, test"):
        read(tmp_path / "hub", split="other")


def test_the_split_keeps_a_question_on_one_side(tmp_path):
    prompts = [[f"Why {n}?", [*chat(f" why  {n}?", "So."), *ASKED]] for n in range(200)]
    rows = read(
        write_rows(tmp_path / "rows", [{"prompt": p, "completion": "a", "label": True} for two in prompts for p in two])
    )
    sides = [row.place < 0.25 for row in rows]
    assert sides[::2] == sides[1::2] and 35 < sum(sides[::2]) < 65


@pytest.mark.parametrize("recipe", sorted((ROOT / "training/recipes").rglob("*.toml")), ids=lambda path: path.stem)
def test_the_recipes_have_only_known_keys(recipe):
    assert Settings.model_validate({"data": "given by a flag"} | tomllib.loads(recipe.read_text())).model


def test_lists_in_a_csv_file_and_a_fault_that_its_rows_share(tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt;Answers;ranks\n" + 'q;["a", "b"];[2, 1]\n' * 3)
    assert ranking(read(file, columns="completions=answers")[0]) == (ASKED, [("b", "a")])
    with pytest.raises(SetupError, match=r"line 2, 3, 4: its columns, prompt, answers, ranks, are [^\n]*$"):
        read(file)


def test_a_misspelt_name_of_ours_is_refused(tmp_path):
    row = {"prompt": "?", "chosen": "a", "rejected": "b", "gap": 2}
    assert one(tmp_path, row, columns="margin=gap").margin == 2
    with pytest.raises(SetupError, match=r"there is no 'margn'; ours are .*margin"):
        one(tmp_path, row, columns="margn=gap")
