"""Judges that run on the server's own engine, against plain transformers."""

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration

from rewardserve.model.next_token import NextToken
from rewardserve.model.rendered import Rendered
from tests.support import tiny
from tests.support.servers import serving

# A random model gives no label much probability.
ANY_SHARE = {"min_label_share": 0}
YES, DOUBT = {"Yes": 0.6, "No": 0.2, "Hm": 0.2}, {"No": 0.9, "Yes": 0.1}
OPENING = tiny.CHATML + "{{ '<think>\n' if add_generation_prompt }}"


def labelled_tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["Yes", "No"])
    return tokenizer


def label_logits(model, tokenizer, question, labels):
    ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    return model(torch.tensor([ids["input_ids"]])).logits[0, -1, tokenizer.convert_tokens_to_ids(labels)]


def test_local_judges_read_next_token_logits_on_one_packed_backbone(tmp_path):
    path = tiny.save(tmp_path, head="causal", tokenizer=labelled_tokenizer())
    plain = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)

    def first_wins(a, b):
        question = f"<answer-A>\n{a}\n</answer-A><answer-B>\n{b}\n</answer-B>\n\nReply with only A or B."
        return label_logits(*plain, question, ["A", "B"]).argmax().item() == 0

    templates = {"verifier": "{completion}", "rubric": "{completion}", "pairwise": "{a}{b}"}
    rewards = {kind: {"type": kind, "path": path, "template": text} | ANY_SHARE for kind, text in templates.items()}
    with serving(rewards | {"strict": {"type": "verifier", "path": path, "template": "{completion}"}}) as server:
        assert [engine.runner.describe()["path"] for engine in server.host.engines.values()] == ["packed"]
        for answer in ("4", "the fox", "zzz zzz"):
            start = f"<completion>\n{answer}\n</completion>\n\nReply with only "
            yes = label_logits(*plain, start + "Yes or No.", ["Yes", "No"]).softmax(-1)[0].item()
            rating = label_logits(*plain, start + "1, 2, 3, 4 or 5.", list("12345")).argmax().item() + 1
            share = (first_wins(answer, "5") + 1 - first_wins("5", answer)) / 2
            scores = [server.scores(model=kind, prompt="?", completions=[answer, "5"])[0] for kind in rewards]
            assert scores == approx([yes, rating, share], abs=1e-4)
        assert server.refusal(422, model="strict", prompt="?", completion="4")["type"] == "no_verdict"


def test_a_multimodal_model_judges_text(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    text = sizes | {"vocab_size": 400, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    config = Gemma3Config(text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=1)
    torch.manual_seed(0)
    model, tokenizer = Gemma3ForConditionalGeneration(config).eval(), labelled_tokenizer()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    table = {"type": "verifier", "path": str(tmp_path), "send": "verbatim", "template": "{completion}?"}
    with serving({"only": table | ANY_SHARE}) as server:
        expected = label_logits(model, tokenizer, "4?", ["Yes", "No"]).softmax(-1)[0].item()
        assert server.scores(prompt="?", completion="4") == approx([expected], abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "budgets"),
    [
        ("llama", {}),
        ("qwen3", {"batch_tokens": 7, "cache_mb": 0}),
        ("gpt_neox", {}),
        ("lfm2", {}),
        ("qwen3_5_text", {}),
    ],
)
def test_it_writes_what_transformers_generates(tmp_path, architecture, budgets):
    path = tiny.save(tmp_path, architecture, "causal", max_position_embeddings=128)
    model, chance = AutoModelForCausalLM.from_pretrained(path), np.random.default_rng(0)
    prompts = [np.append(np.arange(5, 25), chance.integers(5, 340, length)) for length in (0, 0, 1, 9, 30, 60)]
    with serving({"only": {"type": "verifier", "path": path}}, **budgets) as server:
        futures = [server.engine.submit([Rendered(ids, np.array([len(ids) - 1]), writes=40)]) for ids in prompts]
        left = server.engine.submit([Rendered(prompts[0], np.array([19]), writes=100)])
        left.cancel()
        for ids, future in zip(prompts, futures, strict=True):
            expected = model.generate(torch.tensor(ids)[None], do_sample=False, max_new_tokens=40)[0, len(ids) :]
            assert [NextToken.of(row).likeliest for row in future.result(60).items[0]] == expected.tolist()
            assert future.result().computed_tokens < len(ids) + 40
        assert server.engine.queued_tokens == 0 and (not budgets or server.engine.runner.cached_tokens == 0)


def test_a_batch_that_fails_costs_a_writer_nothing(tmp_path):
    with serving({"only": {"type": "verifier", "path": tiny.save(tmp_path, head="causal")}}) as server:
        items, backend = (
            [[Rendered(np.arange(5, end), np.array([end - 6]), writes=9)] for end in (20, 30)],
            server.engine.runner.backend,
        )
        expected = [server.engine.submit(item).result().items[0] for item in items]
        start, failures = backend.start, iter([False] * 4 + [True])
        backend.start = lambda *given: 1 / 0 if next(failures, False) else start(*given)
        for future, rows in zip([server.engine.submit(item) for item in items], expected, strict=True):
            assert future.result(60).items[0] == approx(rows, abs=1e-4)


def test_a_local_judge_is_read_after_its_reasoning(tmp_path):
    scripts = {
        "begins": (tiny.CHATML, "<think>", DOUBT, "</think>", "**", YES),
        "opened": (OPENING, DOUBT, "</think>", "**", YES),
        "channels": (tiny.CHATML, "<|channel|>", "analysis", DOUBT, "<|channel|>final<|message|>", YES),
        "bold": (tiny.CHATML, "**", YES),
        "endless": (OPENING, DOUBT, "Hm"),
    }
    rewards = {
        name: {"type": "verifier", "path": tiny.save_scripted(tmp_path / name, *script, template=template)}
        for name, (template, *script) in scripts.items()
    }
    rewards["cut"] = rewards["begins"] | {"max_tokens": 3}
    with serving(rewards) as server:
        scores = [server.scores(model=name, prompt="?", completion="4", on_error="null")[0] for name in rewards]
        assert scores == approx([0.75, 0.75, 0.75, 0.75, None, None], abs=1e-4)
