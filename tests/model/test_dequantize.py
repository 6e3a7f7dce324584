"""Quantized checkpoints, from their own libraries' writers, give transformers' scores or are refused."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    disable_quantization,
)
from pytest import approx
from transformers import AutoModelForSequenceClassification, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from rewardserve.model.checkpoint import load_model
from rewardserve.model.files import Folder
from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.spoiling import change_config, change_weights, refusal
from tests.support.training import train

PROMPT, ANSWERS = "What is two plus two?", ["4", "Two plus two is four.", "The answer is not five, and the dog sleeps"]
SMALL = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8}
UP = "model.layers.0.mlp.up_proj"

FP8, INT8, INT4 = {"num_bits": 8, "type": "float"}, {"num_bits": 8}, {"num_bits": 4}
BY_ROW, BY_GROUP = {"strategy": "channel"}, {"strategy": "group", "group_size": 16}
BY_TOKEN = {"strategy": "token", "dynamic": True}


def scheme(weights, activations=None, targets="Linear"):
    return QuantizationScheme(targets=[targets], weights=weights, input_activations=activations)


def compress(path, *schemes, head="sequence", ignore=("score",), dtype=torch.float32, rounded=True, **config):
    """As llm-compressor does, with random scales in place of its calibration."""
    model = tiny.CLASSES[head].from_pretrained(tiny.save(path, head=head, **SMALL), dtype=dtype)
    groups = {f"group_{number}": group for number, group in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore), **config))
    for name, weight in model.named_parameters():
        if name.endswith("_scale"):
            weight.data.uniform_(0.03, 0.09)
        elif name.endswith("weight_zero_point") and not schemes[0].weights.symmetric:
            weight.data.random_(-3, 3)
    compressor = ModelCompressor.from_pretrained_model(model)
    if rounded:
        compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)
    return path


def to_block_fp8(path, ending="_proj.weight", **stated):
    """transformers' own rounding, which its loader runs only on a GPU."""
    config = FineGrainedFP8Config(weight_block_size=(8, 16), **stated)
    writer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    change_weights(path, lambda w: w.update(writer.convert({name: w[name] for name in w if name.endswith(ending)})))
    change_config(path, quantization_config=config.to_dict())
    return path


def plain_scores(plain):
    plain.model.apply(disable_quantization)  # Of activations. The weights were rounded before they were saved.
    return approx([plain.score(PROMPT, answer) for answer in ANSWERS], abs=1e-4)


def served(path, **reward):
    with serving({"only": {"path": str(path), **reward}}) as server:
        return server.scores(prompt=PROMPT, completions=ANSWERS)


@pytest.fixture(scope="module")
def block_fp8(tmp_path_factory):
    return to_block_fp8(Path(tiny.save(tmp_path_factory.mktemp("fp8"), "qwen3", num_hidden_layers=3)))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Its head is quantized too."""
    weights = INT4 | BY_GROUP | {"symmetric": False}
    return compress(tmp_path_factory.mktemp("packed"), scheme(weights), ignore=[])


def test_block_fp8_takes_the_path_of_a_plain_checkpoint(block_fp8, folders):
    with serving({"fp8": block_fp8, "plain": folders["bt"]}) as server:
        assert server.scores(model="fp8", prompt=PROMPT, completions=ANSWERS) == plain_scores(Plain(block_fp8))
        shown = server.models()
    assert shown["fp8"]["attention"] == shown["plain"]["attention"] != "padded"


def test_block_fp8_experts_with_static_activation_scales(tmp_path):
    tiny.save(tmp_path, "qwen3_moe", moe_intermediate_size=16)
    to_block_fp8(tmp_path, activation_scheme="static", scale_fmt="ue8m0")
    change_weights(tmp_path, lambda w: w.update({"model.layers.0.self_attn.q_proj.activation_scale": torch.ones(())}))
    assert served(tmp_path) == plain_scores(Plain(tmp_path))


def test_blocks_that_reach_over_the_edge_agree_with_weights_expanded_by_hand(tmp_path):
    by_hand = Path(tiny.save(tmp_path / "by_hand", **SMALL))
    quantized = shutil.copytree(by_hand, tmp_path / "quantized")
    values, scales = torch.randn(48, 32).to(torch.float8_e4m3fn), [[0.1, 0.2], [0.3, 0.4]]
    rows = [[float(values[i, j]) * scales[i // 32][j // 20] for j in range(32)] for i in range(48)]
    change_weights(by_hand, lambda w: w.update({f"{UP}.weight": torch.tensor(rows)}))
    parts = {f"{UP}.weight": values, f"{UP}.weight_scale_inv": torch.tensor(scales)}
    change_weights(quantized, lambda w: w.update(parts))
    change_config(quantized, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 20]})
    assert served(quantized) == plain_scores(Plain(by_hand))


def test_a_quantization_that_only_the_text_config_states(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    text = sizes | SMALL | {"vocab_size": 400, "initializer_range": 0.2, "pad_token_id": 0}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    tiny.save(tmp_path, "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    settings = json.loads((to_block_fp8(tmp_path, "up_proj.weight") / "config.json").read_text())
    settings["text_config"]["quantization_config"] = settings.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert served(tmp_path) == plain_scores(Plain(tmp_path))


def test_gpt_oss_experts_in_mxfp4(tmp_path):
    def to_mxfp4(weights):  # Any bytes are valid, and transformers' writer needs a GPU.
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            groups = experts, outputs, inputs // 32
            weights[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(121, 125, groups, dtype=torch.uint8)

    tiny.save(tmp_path, "gpt_oss", intermediate_size=64)
    change_weights(tmp_path, to_mxfp4)
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4", "dequantize": True})
    plain = Plain(tmp_path)
    plain.model.float()  # Older versions leave the experts in bfloat16.
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert served(tmp_path) == plain_scores(plain)


@pytest.mark.parametrize(
    ("schemes", "options"),
    [
        ([scheme(FP8 | BY_ROW, FP8 | BY_TOKEN)], {"dtype": torch.bfloat16}),
        ([scheme(FP8, FP8)], {"kv_cache_scheme": QuantizationArgs(**FP8)}),
        ([scheme(FP8 | {"strategy": "block", "block_structure": [32, 32]}, FP8 | BY_GROUP | {"dynamic": True})], {}),
        ([scheme(INT8 | BY_ROW, INT8 | {"symmetric": False})], {}),
        ([scheme(INT4 | BY_GROUP, None, "re:.*mlp.*proj"), scheme(INT8 | BY_ROW, None, "re:.*attn.*proj")], {}),
    ],
    ids=["FP8 dynamic", "FP8 static with a cache scheme", "FP8 block", "W8A8 static", "W4A16 beside W8A16"],
)
def test_compressed_tensors(tmp_path, schemes, options):
    compress(tmp_path, *schemes, **options)
    assert served(tmp_path) == plain_scores(Plain(tmp_path))


def test_zero_points_and_a_quantized_head(packed):
    plain = Plain(packed)
    assert served(packed) == plain_scores(plain)
    halved = load_model(Folder(str(packed)), AutoModelForSequenceClassification, torch.device("cpu"), torch.bfloat16)
    assert torch.equal(halved.score.weight, plain.model.score.weight)
    assert torch.equal(halved.get_submodule(UP).weight, plain.model.get_submodule(UP).weight.bfloat16())


def test_a_quantized_lm_head(tmp_path):
    compress(tmp_path, scheme(FP8 | BY_ROW), head="causal", ignore=[])
    plain = Plain(tiny.save(tmp_path / "for_its_tokenizer"))
    model = tiny.CLASSES["causal"].from_pretrained(tmp_path)
    inputs = [torch.tensor([plain.encode(plain.chat_text(PROMPT, answer))]) for answer in ANSWERS]
    expected = [model(ids).logits[0, -1, 77].item() for ids in inputs]
    assert served(tmp_path, kind="bt", head_tokens=[77], rendering="chat") == approx(expected, abs=1e-4)


def test_an_adapter_on_a_quantized_base(block_fp8, tmp_path):
    plain = Plain(block_fp8)
    plain.model = peft.get_peft_model(plain.model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    plain.model.save_pretrained(tmp_path)
    assert served(tmp_path) == plain_scores(plain)


def test_training_starts_from_the_expanded_weights_and_saves_a_plain_model(packed, tmp_path):
    trained = train(tmp_path, "bt", packed, epochs=1, lr=1e-12)
    assert "quantization_config" not in (Path(trained) / "config.json").read_text()
    assert served(trained) == plain_scores(Plain(trained))
    assert served(trained) == plain_scores(Plain(packed))


def restate(folder, **values):
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    change_config(folder, quantization_config=stated | values)


def drop(folder, ending):
    change_weights(folder, lambda weights: [weights.pop(name) for name in list(weights) if name.endswith(ending)])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda f: restate(f, quant_method="other"),
            "quantized with other, and that cannot be read; use the checkpoint",
        ),
        (lambda f: change_config(f, quantization_config={"quant_method": "awq", "bits": 4}), "pip install"),
        (lambda f: restate(f, transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "with transforms"),
        (lambda f: restate(f, sparsity_config={"format": "sparse-24-bitmask"}), "saved as sparse-24-bitmask"),
        (lambda f: restate(f, config_groups={"all": {"format": "nvfp4-pack-quantized"}}), "saved as nvfp4"),
        (lambda f: restate(f, config_groups={"all": {"weights": {"num_bits": 3}}}), "in 3 bits"),
        (lambda f: restate(f, config_groups=["all"]), "cannot read the quantization_config"),
        (lambda f: change_weights(f, lambda w: w.update({"score.weight_g_idx": torch.ones(32)})), "weight_g_idx"),
        (lambda f: change_weights(f, lambda w: w.update({f"{UP}.weight_scale": torch.ones(48, 5)})), "do not fit"),
        (lambda f: drop(f, "zero_point"), "zero points that it did not save"),
        (lambda f: drop(f, "score.weight_scale"), "for score.weight"),
        (lambda f: shutil.copy(f / "model.safetensors", f / "model-old.safetensors"), "in two files"),
    ],
)
def test_what_cannot_be_expanded_is_refused(packed, tmp_path, damage, words):
    damage(shutil.copytree(packed, tmp_path / "copy"))
    assert words in refusal(tmp_path / "copy")


def test_a_weight_without_its_scales_is_refused(block_fp8, tmp_path):
    drop(shutil.copytree(block_fp8, tmp_path / "copy"), f"{UP}.weight_scale_inv")
    assert f"no scales for {UP}.weight" in refusal(tmp_path / "copy")


def test_scales_beside_weights_that_were_never_rounded_are_refused(tmp_path):
    assert "before it was rounded" in refusal(compress(tmp_path, scheme(INT8 | BY_ROW), rounded=False))


def test_a_head_that_another_package_has_rounded_is_refused(tmp_path):
    tiny.save(tmp_path, head="causal")
    change_weights(tmp_path, lambda weights: weights.update({"value.weight": torch.ones(1, 32, dtype=torch.int8)}))
    assert "head is quantized" in refusal(tmp_path, kind="bt", head=["value"])
