"""Nothing is guessed at load, and a fast path that is wrong is not used."""

import shutil

import pytest
import torch
from pytest import approx

from rewardserve.backends import backbone
from rewardserve.backends.cpu import onednn
from rewardserve.errors import SetupError
from rewardserve.model.device import choose_device, choose_dtype
from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.spoiling import change_config, change_weights, refusal

SCALE = "model.layers.0.mlp.up_proj.weight_scale"


def test_what_cannot_be_read_is_asked_for(folders, tmp_path):
    assert "rewardtrain bt --model" in refusal(folders["base"])
    assert "--kind orm or --kind value" in refusal(folders["orm"])
    assert "--classes" in refusal(folders["prm3"], kind="prm")
    assert "wrong and correct" in refusal(folders["prm"], classes=["wrong", "wrong"])
    assert "2 labels, and this prm needs 3" in refusal(folders["prm"], classes=["wrong", "neutral", "correct"])
    assert "a bt with one or two" in refusal(tiny.save(tmp_path / "three", labels=3))
    named = tiny.save(tmp_path / "named", head="token", labels=2, id2label={0: "good", 1: "bad"})
    assert "classes.0" in refusal(named)
    assert "at most 512" in refusal(folders["bt"], max_length=513)
    assert "is no folder" in refusal(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: change_weights(f, lambda w: w.update(v_head=w.pop("score.weight"))), "for score.weight"),
        (lambda f: change_weights(f, lambda w: w.update({"score.weight": torch.ones(2, 32)})), "for score.weight"),
        (lambda f: change_weights(f, lambda w: w.update({"score.bias": torch.ones(1)})), "ignores: score.bias"),
        (lambda f: change_weights(f, lambda w: w.pop("model.norm.weight")), "for model.norm.weight"),
        (lambda f: change_weights(f, lambda w: w.update({SCALE: torch.ones(1)})), f"unused, such as {SCALE}"),
        (lambda f: change_config(f, num_hidden_layers=2), "unused, such as model.layers.2"),
        (lambda f: change_config(f, quantization_config={"quant_method": "modelopt"}), "quantized with modelopt"),
        (lambda f: (f / "hf_quant_config.json").write_text('{"quantization": {}}'), "quantized with modelopt"),
        (lambda f: (f / "model.safetensors").rename(f / "weights"), "has no model.safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut off"), "cannot load"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer files"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "rewardserve.json").write_text('{"format_version": 2}'), "needs a newer rewardserve"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folders, tmp_path, damage, words):
    damage(shutil.copytree(folders["bt"], tmp_path / "copy"))
    assert words in refusal(tmp_path / "copy")


def test_weights_that_change_no_score_may_be_left_over(folders, tmp_path):
    copy = shutil.copytree(folders["bt"], tmp_path / "copy")
    spare = ["lm_head.weight", "vision_tower.patch.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    change_weights(copy, lambda weights: weights.update({name: torch.ones(1) for name in spare}))
    with serving(copy) as server:
        assert server.scores(prompt="?", completion="a") == approx([Plain(folders["bt"]).score("?", "a")], abs=1e-4)


def test_scores_are_raw_logits(folders, tmp_path):
    copy = shutil.copytree(folders["bt"], tmp_path / "copy")
    change_weights(copy, lambda weights: weights["score.weight"].mul_(12 / Plain(copy).score("?", "a")))
    with serving(copy) as server:
        assert server.scores(prompt="?", completion="a") == approx([12], abs=1e-3)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text", "gpt2", "bert"])
def test_weights_that_are_overwritten_on_disk_do_not_change_a_running_server(tmp_path, architecture):
    expected = Plain(tiny.save(copy := tmp_path, architecture)).score("?", "a")
    with serving(copy) as server:
        with (copy / "model.safetensors").open("r+b") as file:
            file.write(bytes((copy / "model.safetensors").stat().st_size))
        assert server.scores(prompt="?", completion="a") == approx([expected], abs=1e-4)


def test_the_check_at_load_catches_an_architecture_that_packs_wrongly(tmp_path, caplog):
    # In a bidirectional Gemma, tokens see what follows them.
    plain = Plain(tiny.save(tmp_path, "gemma3_text", use_bidirectional_attention=True))
    with serving(tmp_path) as server:
        assert server.models()["only"]["path"] == "padded" and "is off the plain forward" in caplog.text
        scores = server.scores(prompt="?", completions=["a", "b c"])
    assert scores == approx([plain.score("?", "a"), plain.score("?", "b c")], abs=1e-4)


@pytest.mark.skipif(not onednn.AVAILABLE, reason="needs an x86 CPU")
def test_a_tuned_module_that_is_wrong_gives_way_to_transformers_own(folders, monkeypatch, caplog):
    prepacked = onednn.prepacked
    monkeypatch.setattr(onednn, "prepacked", lambda weight, bias: prepacked(weight * 1.01, bias))
    with serving(folders["bt"]) as server:
        assert server.models()["only"]["path"] == "packed" and "loading it again" in caplog.text
        assert server.scores(prompt="?", completion="a") == approx([Plain(folders["bt"]).score("?", "a")], abs=1e-4)


def test_a_memory_cap_bounds_the_longest_item_and_says_so(tmp_path, caplog):
    path = tiny.save(tmp_path, max_position_embeddings=8192)
    with serving(path, max_memory_mb=1, cache_mb=None) as server:
        limit = server.models()["only"]["max_length"]
        assert limit * 3 * 2 * 2 * 8 * 4 < 2**20 and f"memory limits an item to {limit} tokens" in caplog.text
        scores = server.scores(items=[{"prompt": x * 9000, "completion": "a"} for x in "~^"], truncate="prompt")
        text = server.rendered(prompt="^" * 9000, completion="a", truncate="prompt")["token_ids"]
    assert scores[1] == approx(Plain(path).logits(text).item(), abs=1e-4)


def test_a_model_that_padding_changes_runs_each_item_alone(tmp_path, monkeypatch):
    plain = Plain(tiny.save(tmp_path, "deberta-v2", tokenizer=tiny.pair_tokenizer()))
    pad = backbone.Backbone._pad
    monkeypatch.setattr(backbone.Backbone, "_pad", lambda self, rows, value=1: pad(self, rows, value))
    with serving(tmp_path) as server:
        assert server.models()["only"]["path"] == "single"
        scores = server.scores(prompt="?", completions=["a", "b c"])
    assert scores == approx([plain.pair_score("?", "a"), plain.pair_score("?", "b c")], abs=1e-4)


def test_longrope_is_capped_where_it_would_switch_a_whole_batch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 8.0}
    tiny.save(tmp_path, rope_parameters=rope | {"original_max_position_embeddings": 64, "rope_theta": 1e4})
    with serving(tmp_path) as server:
        assert server.models()["only"]["max_length"] == 64


@pytest.mark.parametrize("template", [tiny.CHATML, tiny.TRIMMING], ids=["without", "with"])
def test_gemma_gets_one_bos_whether_or_not_its_template_writes_it(tmp_path, template):
    tiny.save(tmp_path, "gemma2", tokenizer=tiny.byte_tokenizer(template, adds_bos=True))
    with serving(tmp_path) as server:
        ids = server.rendered(prompt="?", completion="a")["token_ids"]
    assert ids[0] == 1 and ids.count(1) == 1


def test_auto_dtype(monkeypatch):
    assert choose_dtype("auto", torch.device("cpu")) == torch.float32
    for capability, dtype in [((7, 5), torch.float32), ((8, 0), torch.bfloat16)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert choose_dtype("auto", torch.device("cuda")) == dtype
    with pytest.raises(SetupError, match="no device 'cuda:99'"):
        choose_device("cuda:99")
