"""rewardtrain: what it learns from, what it writes, and that the server agrees."""

import json
import logging
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoModel

from rewardserve.backends.backbone import Backbone
from rewardserve.errors import SetupError
from rewardserve.model.arrays import ints
from rewardserve.model.files import Folder
from rewardserve.model.formats.stock import make_spec
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.processes.serve import load_here
from rewardtrain.data import read_rows
from rewardtrain.examples import ExampleMaker
from rewardtrain.matmul import use_onednn
from rewardtrain.objective import Objective
from rewardtrain.settings import Settings
from tests.support import tiny
from tests.support.files import write_rows
from tests.support.plain import Plain
from tests.support.servers import configure, serving
from tests.support.training import ROWS, train


def check_learnt(server):
    four, five = server.scores(model="bt", prompt="Question 99?", completions=["It is four", "It is five"])
    assert four > five + 1
    four, five = server.scores(
        model="orm", items=[{"prompt": "Q1", "completion": "four"}, {"prompt": "Q2", "completion": "five"}]
    )
    assert four > 0.6 > 0.4 > five
    steps = server.ask(model="prm", prompt="Q12", completion="four\n\ndog\n\nfive")["details"][0]["steps"]
    assert [step["label"] for step in steps] == ["correct", "neutral", "wrong"]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
def test_full_fine_tunes_learn_and_plain_transformers_gives_the_served_scores(tmp_path, architecture):
    base = tiny.save(tmp_path / "base", architecture, "causal")
    paths = {kind: train(tmp_path, kind, base) for kind in ROWS}
    with serving(paths) as server:
        check_learnt(server)
        assert server.scores(model="bt", prompt="?", completion="a") == approx(
            [Plain(paths["bt"]).score("?", "a")], abs=1e-4
        )
        tokens = server.ask(model="orm", prompt="?", completion="a b")["details"][0]["tokens"]
        assert tokens["probs"] == approx(Plain(paths["orm"], True).token_probs("?", "a b"), abs=1e-4)
        wrong = Plain(paths["prm"], True).step_probs("?", ["a", "b"], in_chat=True)[:, 0].tolist()
        assert server.scores(model="prm", prompt="?", completion="a\n\nb") == approx([1 - max(wrong)], abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "tokenizer"),
    [
        ("llama", tiny.byte_tokenizer(tiny.TRIMMING, pad=None)),
        ("llama", tiny.byte_tokenizer(None, adds_bos=True)),
        ("gpt_neox", tiny.byte_tokenizer()),
        ("bert", tiny.pair_tokenizer()),
    ],
    ids=["pad is eos", "no template", "padded", "encoder"],
)
def test_the_trained_score_is_the_served_score_and_transformers_too(tmp_path, monkeypatch, architecture, tokenizer):
    seen, forward = {}, Objective.forward

    def watch(objective, examples):
        seen.update(objective=objective, items=examples[0].items)
        return forward(objective, examples)

    monkeypatch.setattr(Objective, "forward", watch)
    base = tiny.save(tmp_path / "base", architecture, "causal", tokenizer=tokenizer)
    path = train(tmp_path, "bt", base, ROWS["bt"][:1], epochs=2)
    seen["scores"] = seen["objective"].head(seen["objective"].backbone(seen["items"]))
    body = {"prompt": "Question 0?", "completions": ["It is four", "It is five"]}
    with serving(path) as server:
        scores, shown = server.scores(**body), server.ask("/render", **body)["items"]
    assert [item["token_ids"] for item in shown] == [item.ids.tolist() for item in seen["items"]]
    assert scores == approx(seen["scores"].flatten().tolist(), abs=1e-4) and scores[0] != scores[1]
    assert scores == approx([Plain(path).logits(item["token_ids"]).item() for item in shown], abs=1e-4)


def test_frozen_heads_are_small_share_their_backbone_and_know_it(tmp_path, folders):
    base = shutil.copytree(folders["base"], tmp_path / "base")
    paths = {kind: train(tmp_path, kind, base, freeze_backbone=True, epochs=40, lr=0.03) for kind in ROWS}
    assert [file.name for file in (tmp_path / "bt").glob("*.safetensors")] == ["head.safetensors"]
    with serving(paths) as server:
        check_learnt(server)
        assert len(server.host.engines) == 1
        assert len({model["fingerprint"] for model in server.models().values()}) == 3
        assert "say which reward" in server.refusal(422, prompt="?", completion="a")["message"]
        [score] = server.scores(model="bt", prompt="?", completion="a")
        assert server.ask(model="orm", prompt="?", completion="a")["usage"]["computed_tokens"] == 0
        ids = server.rendered(model="bt", prompt="?", completion="a")["token_ids"]
    hidden = AutoModel.from_pretrained(base)(torch.tensor([ids])).last_hidden_state[0, -1]
    assert score == approx((load_file(tmp_path / "bt/head.safetensors")["weight"] @ hidden).item(), abs=1e-4)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(SetupError, match="set this reward's `backbone`"):
        load_here(configure(paths))
    with serving({"bt": {"path": paths["bt"], "backbone": str(moved)}}) as server:
        assert server.scores(prompt="?", completion="a") == approx([score], abs=1e-4)
    tiny.save(base, head="causal", seed=1)
    with pytest.raises(SetupError, match="has other weights"):
        load_here(configure(paths))
    with pytest.raises(SetupError, match="was trained with step_marker"):
        load_here(configure({"prm": {"path": paths["prm"], "step_marker": "!"}}))


@pytest.mark.parametrize("architecture", tiny.PACKED)
def test_packed_gradients_equal_plain_ones_and_the_prompt_runs_once(tmp_path, architecture):
    model = Plain(tiny.save(tmp_path, architecture)).model
    pair = [[*range(10, 22), 30, 31], [*range(10, 22), 40, 41, 42]]

    def gradients(scores):
        return torch.autograd.grad(-torch.nn.functional.logsigmoid(scores[0] - scores[1]), list(model.parameters()))

    plain = gradients(torch.cat([model(torch.tensor([ids])).logits for ids in pair]))
    backbone, ran = Backbone(model), []
    backbone.pack(True)
    use_onednn(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: ran.append(inputs[0].numel()))
    packed = gradients(model.score(backbone([Rendered(ints(ids), ints([len(ids) - 1])) for ids in pair])))
    torch.testing.assert_close(packed, plain, atol=1e-4, rtol=1e-4)
    assert ran == [17]


def test_each_judged_step_gets_exactly_one_label(tmp_path, folders):
    steps = ["a dot.", "a space ", "a newline\n", "中"]
    data = write_rows(tmp_path / "rows", [{"prompt": "?", "completions": steps, "labels": [True, None, False, 0]}])
    base = Folder(folders["base"])
    spec = make_spec(base, "prm", step_marker="<extra_0>", classes=("wrong", "neutral", "correct"))
    settings = Settings(model="", data=str(data), output="")
    maker = ExampleMaker(Renderer(base.tokenizer, spec, 512), settings, three_valued=True)
    [row] = read_rows(str(data), settings)
    example = maker.build(row, maker.render(row, Counter()))
    markers = [place for place, token in enumerate(example.items[0].ids) if token == 4]
    assert example.items[0].positions.tolist() == [markers[0], *markers[2:]] and example.targets.tolist() == [
        [0, 0, 1],
        [1, 0, 0],
        [0, 1, 0],
    ]


def test_rows_that_teach_nothing_are_dropped_and_counted(tmp_path, folders, caplog):
    useless = [
        {"prompt": "~" * 600, "chosen": "yes", "rejected": "no"},
        {"prompt": "?", "chosen": "a", "rejected": "a"},
    ]
    with caplog.at_level(logging.INFO, "rewardtrain"):
        train(tmp_path, "bt", folders["base"], ROWS["bt"] + useless, epochs=1)
    assert (
        "16 of 18 rows, as 16 pairs; dropped 2 completions over 512 tokens; dropped 1 rows whose chosen and"
        in caplog.text
    )
    with pytest.raises(SetupError, match="no row to train on: 0 of 1 rows; dropped 1 rows with no label"):
        train(tmp_path, "prm", folders["base"], [{"prompt": "?", "completions": ["a"], "labels": [None]}])


@pytest.mark.parametrize(
    ("kind", "line", "words"),
    [
        ("bt", '{"prompt": "?", "chosen": "a"}', "line 3: it lacks chosen or rejected"),
        ("bt", '{"chosen": "a", "rejected": "b"}', "line 3: it lacks a prompt"),
        ("bt", '{"prompt": "?", ', "line 3: it is not one JSON object"),
        ("bt", '{"prompt": "\\ud83d", "chosen": "a", "rejected": "b"}', "line 3: the text has a lone surrogate"),
        ("orm", '{"prompt": "?", "completion": "a", "label": 0.5}', "line 3: label"),
        ("prm", '{"prompt": "?", "completions": ["a"], "labels": [1, 1]}', "line 3: 1 completions have 2 labels"),
        ("prm", '{"prompt": "?", "completions": ["a"], "labels": [2]}', "line 3: labels.0"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, folders, kind, line, words):
    (data := tmp_path / "rows.jsonl").write_text(f"\ufeff{json.dumps(ROWS[kind][0])}\r\n\r\n{line}")
    with pytest.raises(SetupError, match=words):
        train(tmp_path, kind, folders["base"], data=str(data))


def test_nothing_is_overwritten_or_left_half_written(tmp_path, folders):
    path = Path(train(tmp_path, "bt", folders["base"], epochs=1))
    assert len({file.stat().st_mode for file in path.iterdir()}) == 1
    before = (path / "model.safetensors").read_bytes()
    with pytest.raises(SetupError, match="never overwritten"):
        train(tmp_path, "bt", folders["base"])
    with pytest.raises(SetupError, match="diverged"):
        train(tmp_path, "orm", folders["base"], lr=1e30)
    assert (path / "model.safetensors").read_bytes() == before
    assert {entry.name for entry in tmp_path.iterdir()} == {"bt", "bt.jsonl", "orm.jsonl"}


def test_the_command_takes_a_recipe_and_flags(tmp_path, folders):
    (tmp_path / "recipe.toml").write_text(f"model = '{folders['base']}'\nstep_marker = '!'\nfreeze_backbone = true")
    rows = [{"prompt": "?", "completions": ["a", "b"], "labels": [True, False]}]
    command = [sys.executable, "-m", "rewardtrain", "prm", "--recipe", "recipe.toml", "--step-marker", r"\n\n"]
    command += ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--output", "out", "--validation", "0"]
    subprocess.run(command, cwd=tmp_path, check=True)
    written = json.loads((tmp_path / "out/rewardserve.json").read_text())
    assert (written["format_version"], written["step_marker"], written["classes"]) == (1, "\n\n", ["wrong", "correct"])
    (tmp_path / "recipe.toml").write_text("epoch = 3")
    failed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode == 1 and "epoch: unknown field" in failed.stderr and "Traceback" not in failed.stderr
