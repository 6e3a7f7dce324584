"""Over HTTP, a score is the checkpoint's own number for that input alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoConfig, AutoTokenizer

from tests.support import tiny
from tests.support.plain import Plain, classifier, has_token_classifier
from tests.support.servers import serving
from tests.support.texts import COMPLETIONS, PROMPT, SMOL

MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
KINDS = ("bt", "orm", "prm")
TURNS = [{"role": role, "content": f"{role} says so"} for role in ("system", "user", "assistant", "user")]


def check_all_kinds(rewards, path, **options):
    bt, orm, prm = Plain(rewards["bt"]), Plain(rewards["orm"], True), Plain(rewards["prm"], True)
    with serving(rewards | {"orm": {"path": rewards["orm"], "kind": "orm"}}, **options) as server:
        assert {model["path"] for model in server.models().values()} == {path}
        for prompt in (PROMPT, TURNS):
            scores = server.scores(model="bt", prompt=prompt, completions=COMPLETIONS)
            assert scores == approx([bt.score(prompt, each) for each in COMPLETIONS], abs=1e-4)
        details = server.ask(model="orm", prompt=PROMPT, completions=COMPLETIONS)["details"]
        for completion, detail in zip(COMPLETIONS, details, strict=True):
            assert detail["tokens"]["probs"] == approx(orm.token_probs(PROMPT, completion), abs=1e-4)
        details = server.ask(model="prm", prompt=PROMPT, completions=COMPLETIONS)["details"]
        for completion, detail in zip(COMPLETIONS, details, strict=True):
            expected = prm.step_probs(PROMPT, completion.split("\n\n"))[:, 1].tolist()
            assert [step["score"] for step in detail["steps"]] == approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", [*tiny.PACKED, "gpt_neox"])
def test_all_kinds_on_each_architecture(tmp_path, architecture):
    rewards = {"bt": tiny.save(tmp_path / "bt", architecture)}
    is_stock = has_token_classifier(AutoConfig.from_pretrained(rewards["bt"]))
    steps = {"rendering": "plain", "add_bos": True, "step_marker": "\n", "classes": ["wrong", "correct"]}
    for kind, labels, spec in [("orm", 1, {"rendering": "chat"}), ("prm", 2, steps)]:
        rewards[kind] = tiny.save(tmp_path / kind, architecture, "token" if is_stock else "sequence", labels)
        if not is_stock:
            (tmp_path / kind / "rewardserve.json").write_text(json.dumps({"format_version": 1, "kind": kind, **spec}))
    check_all_kinds(rewards, "packed" if architecture in tiny.PACKED else "padded", batch_tokens=48)


_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32}


@pytest.mark.parametrize(
    ("architecture", "text", "others"),
    [
        ("gemma3", "gemma3_text", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
        ("gemma4", "gemma4_text", {"vision_config": _VISION | {"position_embedding_size": 8}}),
        ("gemma4_unified", "gemma4_unified_text", {}),
        ("mistral3", "ministral3", {"vision_config": _VISION | {"model_type": "pixtral"}}),
        ("qwen3_5", "qwen3_5_text", {"vision_config": _QWEN_VISION}),
        ("qwen3_5_moe", "qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
    ],
)
def test_a_multimodal_model_runs_as_its_language_model(tmp_path, architecture, text, others):
    text_config = AutoConfig.from_pretrained(tiny.save(tmp_path, text))
    config = AutoConfig.for_model(architecture, text_config=text_config, num_labels=1, **others)
    classifier(config)._from_config(config).save_pretrained(tmp_path)
    with serving(tmp_path) as server:
        assert server.models()["only"]["path"] == "packed"
        scores = server.scores(prompt=PROMPT, completions=COMPLETIONS)
    plain = Plain(tmp_path)
    assert scores == approx([plain.score(PROMPT, each) for each in COMPLETIONS], abs=1e-4)


def test_all_kinds_on_smollm2(tmp_path):
    for kind, head, labels in [("bt", "sequence", 1), ("orm", "token", 1), ("prm", "token", 2)]:
        torch.manual_seed(0)
        tiny.CLASSES[head].from_pretrained(SMOL, num_labels=labels).save_pretrained(tmp_path / kind)
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path / kind)
    check_all_kinds({kind: str(tmp_path / kind) for kind in KINDS}, "packed")


@pytest.mark.parametrize("architecture", tiny.PACKED)
def test_long_inputs_run_their_prompt_once_in_chunks_or_whole(tmp_path, architecture):
    window = {"sliding_window": 170} if "sliding_window" in tiny.PACKED[architecture] else {}
    plain, prompt = Plain(tiny.save(tmp_path, architecture, **window)), " ".join(map(str, range(100)))
    completions = ["4", "0123456789" * 20, "9876543210" * 9]
    expected = [plain.score(prompt, each) for each in completions]
    with serving(tmp_path, batch_tokens=150) as server:
        assert server.models()["only"]["fused"] == (architecture in tiny.FUSED)
        usage = server.ask(prompt="x" * 200, completions=["Yes.", "No.", "Four.", "Five."])["usage"]
        assert usage["computed_tokens"] < usage["input_tokens"] / 3
        assert server.scores(prompt=prompt, completions=completions) == approx(expected, abs=1e-4)
        server.engine.batch_tokens, server.engine.runner.cache.ready[:] = 1024, False
        assert server.scores(prompt=prompt, completions=completions) == approx(expected, abs=1e-4)


def test_cross_encoder_from_the_hub():
    plain, completions = Plain(MINILM), [*COMPLETIONS, ""]
    with serving(MINILM) as server:
        assert server.models()["only"]["path"] == "unpadded"
        expected = [plain.pair_score(PROMPT, each) for each in completions]
        assert server.scores(prompt=PROMPT, completions=completions) == approx(expected, abs=1e-4)
        hostile = server.rendered(prompt="a [SEP] b " * 300, completion="c [SEP] [CLS] d", truncate="prompt")
        assert hostile["token_ids"].count(102) == 2 and hostile["token_ids"].count(101) == 1
        assert 380 < len(hostile["token_ids"]) < 400 and hostile["text"].endswith("[SEP]c [SEP] [CLS] d[SEP]")


@pytest.mark.parametrize("architecture", [*tiny.UNPADDED, "xlm-roberta", "deberta-v2"])
def test_encoders_score_a_text_pair(tmp_path, architecture):
    path = tiny.save(tmp_path, architecture, tokenizer=tiny.pair_tokenizer())
    expected = [Plain(path).pair_score(PROMPT, each) for each in COMPLETIONS]
    with serving(path) as server:
        assert server.models()["only"]["path"] == "un" * (architecture != "deberta-v2") + "padded"
        assert server.scores(prompt=PROMPT, completions=COMPLETIONS) == approx(expected, abs=1e-4)
        assert server.scores(prompt="~" * 900, completion="4", truncate="prompt")[0] is not None


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_long_input_within_modernberts_window(tmp_path, pooling):
    options = {"classifier_pooling": pooling, "local_attention": 128, "max_position_embeddings": 1024}
    plain = Plain(tiny.save(tmp_path, "modernbert", tokenizer=tiny.pair_tokenizer(), **options))
    completions = ["4", " ".join(map(str, range(180))), "5"]
    with serving(tmp_path) as server:
        assert server.models()["only"]["path"] == "unpadded"
        scores = server.scores(prompt=PROMPT, completions=completions)
    assert scores == approx([plain.pair_score(PROMPT, each) for each in completions], abs=1e-4)


def test_roberta_gives_no_place_to_a_pad_among_a_callers_ids(tmp_path):
    plain = Plain(tiny.save(tmp_path, "roberta", tokenizer=tiny.pair_tokenizer()))
    inputs = [[1, 9, 0, 0, 10, 3], [1, 11, 3]]
    with serving(tmp_path) as server:
        data = server.ask("/classify", input=inputs, use_activation=False)["data"]
    assert [each["probs"][0] for each in data] == approx([plain.logits(ids).item() for ids in inputs], abs=1e-4)


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_encoder_scores_each_completion_token(tmp_path, architecture):
    plain = Plain(tiny.save(tmp_path, architecture, "token", tokenizer=tiny.pair_tokenizer()), per_token=True)
    logits = plain.logits(plain.tokenizer(PROMPT, "xyz")["input_ids"])
    with serving({"orm": {"path": str(tmp_path), "kind": "orm"}}) as server:
        assert server.models()["orm"]["path"] == "unpadded"
        tokens = server.ask(prompt=PROMPT, completions=["xyz", "a longer one"])["details"][0]["tokens"]
    assert tokens["probs"] == approx(logits[-4:, 0].sigmoid().tolist(), abs=1e-4)
    assert tokens["offsets"] == [[0, 1], [1, 2], [2, 3], [3, 3]]


def test_pad_equal_to_eos_reads_where_transformers_does(tmp_path):
    path = tiny.save(tmp_path, tokenizer=tiny.byte_tokenizer(tiny.TRIMMING, pad="<|im_end|>"))
    with serving(path) as server:
        four, five = server.scores(prompt=TURNS, completions=["4", "5"])
    assert [four, five] == approx([Plain(path).score(TURNS, each) for each in "45"], abs=1e-4)
    assert abs(four - five) > 1e-2


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox"])
def test_a_tokenizer_that_pads_left_changes_nothing(tmp_path, architecture):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.padding_side = "left"
    path, completions = tiny.save(tmp_path, architecture, tokenizer=tokenizer), ["4", "four " * 8]
    with serving(path) as server:
        scores = server.scores(prompt="?", completions=completions)
    assert scores == approx([Plain(path).score("?", each) for each in completions], abs=1e-4)


def test_with_no_template_text_is_joined_as_trl_does(tmp_path):
    plain = Plain(tiny.save(tmp_path, tokenizer=tiny.byte_tokenizer(None, adds_bos=True)))
    expected = plain.logits(plain.tokenizer("Two plus two is four.<|im_end|>")["input_ids"]).item()
    with serving(tmp_path) as server:
        assert server.scores(prompt="Two plus two", completion=" is four.") == approx([expected], abs=1e-4)


def test_concurrent_one_item_calls_each_get_their_own_score(server, folders):
    plain = Plain(folders["bt"])
    items = [(f"Question {n % 5}", "four " * (n % 31) + str(n)) for n in range(96)]
    with ThreadPoolExecutor(32) as callers:
        scores = list(callers.map(lambda item: server.scores(prompt=item[0], completion=item[1])[0], items))
    assert scores == approx([plain.score(*item) for item in items], abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_half_precision_makes_no_false_ties_and_is_as_close_as_transformers(tmp_path, architecture):
    encoder = architecture == "bert"
    path = tiny.save(tmp_path, architecture, tokenizer=tiny.pair_tokenizer() if encoder else None, bfloat16=True)
    completions = [f"The answer is {n}." for n in range(200)]
    exact, half = (
        np.array([(plain.pair_score if encoder else plain.score)(PROMPT, each) for each in completions])
        for plain in (Plain(path), Plain(path, dtype=torch.bfloat16))
    )
    with serving(path, dtype="bfloat16") as server:
        ours = np.array(server.scores(prompt=PROMPT, completions=completions))
    assert len(set(half)) < len(set(ours)) == len(completions)
    # An encoder runs transformers' own layers, so which of the two is closer depends on the CPU.
    assert np.linalg.norm(ours - exact) <= (1.1 if encoder else 1) * np.linalg.norm(half - exact)
