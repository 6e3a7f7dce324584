"""What passes for a stock model: classifiers of two labels do, and a checkpoint's own code does not."""

import json
import shutil

import pytest
import torch
from pytest import approx
from safetensors.torch import save_file

from rewardserve.config import ModelOptions
from rewardserve.errors import SetupError
from rewardserve.model.formats import read_checkpoint, read_language_model
from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.spoiling import change_config, refusal

SEQUENCE, CAUSAL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
HEAD = {"kind": "bt", "head": ["score"]}


@torch.no_grad()
def test_two_labels_give_the_log_odds_of_the_good_one(tmp_path):
    decoder = Plain(tiny.save(tmp_path / "decoder", labels=2, id2label={0: "Safe", 1: "Unsafe"}))
    encoder = Plain(tiny.save(tmp_path / "encoder", "bert", labels=2, tokenizer=tiny.pair_tokenizer()))
    stated = {"path": str(tmp_path / "encoder"), "classes": ["wrong", "correct"]}
    rewards = {"named": tmp_path / "decoder", "pair": stated, "alone": stated | {"rendering": "completion"}}
    logits = {
        "named": decoder.logits(decoder.encode(decoder.chat_text("?", "a b"))).flip(0),
        "pair": encoder.model(**encoder.tokenizer(["?"], ["a b"], return_tensors="pt")).logits[0],
        "alone": encoder.model(**encoder.tokenizer(["a b"], return_tensors="pt")).logits[0],
    }
    with serving(rewards) as server:
        named = server.models()["named"]
        assert (named["path"], named["classes"]) == ("packed", ["correct", "wrong"])
        for name, values in logits.items():
            scores = server.scores(model=name, prompt="?", completions=["a b", "c"])
            assert scores[0] == approx(values.softmax(0)[1].logit().item(), abs=1e-4)


def test_the_good_label_is_never_guessed(folders, tmp_path):
    copy = shutil.copytree(folders["bt"], tmp_path / "copy")
    for names in [("LABEL_0", "LABEL_1"), ("no", "yes"), ("good", "positive"), ("negative", "toxic")]:
        change_config(copy, id2label=dict(enumerate(names)))
        assert f"--classes wrong,correct to reward {names[1]}" in refusal(copy)
    change_config(copy, id2label={1: "non-toxic", 0: "toxic"})
    assert read_checkpoint(str(copy), ModelOptions()).spec.classes == ("wrong", "correct")
    assert "wrong and correct" in refusal(copy, classes=["neutral", "correct"])
    change_config(copy, problem_type="multi_label_classification")
    assert "trained apart" in refusal(copy)


@pytest.mark.parametrize(
    ("code", "stated", "is_refused"),
    [
        ({SEQUENCE: "modeling_llama.LlamaForSequenceClassification"}, {}, True),
        ({SEQUENCE: "own.MeanPooled"}, {}, True),
        ({"AutoModel": "someone/else--own.Bidirectional"}, {}, True),
        ({"AutoConfig": "own.Config"}, {}, True),
        ({"AutoTokenizer": ["own.Slow", None]}, {}, False),
        ({"AutoConfig": "own.Config", SEQUENCE: "own.LlamaForSequenceClassification"}, HEAD, False),
        ({"AutoModel": "own.LlamaModel", SEQUENCE: "own.LlamaForSequenceClassification"}, HEAD, True),
        ({CAUSAL: "own.LlamaForCausalLM"}, HEAD, True),
        ({CAUSAL: "modeling_phi3.Phi3ForCausalLM"}, {}, True),
    ],
)
def test_own_code_under_a_stock_name(folders, tmp_path, code, stated, is_refused):
    change_config(copy := shutil.copytree(folders["bt"], tmp_path / "copy"), auto_map=code)
    if is_refused:
        assert "in its own code, which is never run" in refusal(copy, **stated)
    else:
        assert read_checkpoint(str(copy), ModelOptions(**stated)).spec.kind == "bt"


def test_own_code_under_a_language_model_whatever_reads_it(folders, tmp_path):
    base = shutil.copytree(folders["base"], tmp_path / "base")
    name = json.loads((base / "config.json").read_text())["architectures"][0]
    change_config(base, auto_map={CAUSAL: f"own.{name}"})
    assert "its own code" in refusal(base, kind="bt", head_tokens=[7])
    with pytest.raises(SetupError, match="its own code"):
        read_language_model(str(base), ("Yes", "No"))
    (adapter := tmp_path / "adapter").mkdir()
    options = {"peft_type": "LORA", "task_type": "SEQ_CLS", "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(options))
    save_file({"base_model.model.score.weight": torch.ones(1, 32)}, adapter / "adapter_model.safetensors")
    assert "its own code" in refusal(adapter)


def test_code_that_transformers_has_taken_in(folders, tmp_path):
    shutil.copytree(folders["bt"], tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, model_type="phi3", architectures=["Phi3ForSequenceClassification"])
    code = {"AutoConfig": "configuration_phi3.Phi3Config", CAUSAL: "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"}
    change_config(tmp_path, auto_map=code)
    assert read_checkpoint(str(tmp_path), ModelOptions()).family == "stock"
    for target in ("modeling_phi3.Phi3ForRanking", "own.Phi3ForSequenceClassification"):
        change_config(tmp_path, auto_map=code | {SEQUENCE: target})
        assert target in refusal(tmp_path)
