"""Each family, as a tiny random checkpoint in its real layout, against its makers' method written out plainly."""

import os
from pathlib import Path

import peft
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from tests.support import tiny
from tests.support.families import ANSWER, LLAMA, QUESTION, STEPS, Made, mlp
from tests.support.plain import Plain, chat
from tests.support.servers import serving
from tests.support.spoiling import refusal

REASON = "Please reason step by step, and put your final answer within \\boxed{}."


def served(path, completion=ANSWER, **reward):
    with serving({"only": {"path": str(path), **reward}}) as server:
        assert server.models()["only"]["path"] == "packed"
        return server.ask(prompt=QUESTION, completion=completion)


def step_scores(path, completion, **reward):
    return [step["score"] for step in served(path, completion, **reward)["details"][0]["steps"]]


def sentencepiece_tokenizer():
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=["\n"])
    backend.train_from_iterator([*tiny.CORPUS, *STEPS, *["+ - ки 12:"] * 50], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize(("name", "system"), [("Qwen2.5-Math-RM-72B", REASON), ("WorldPM-72B", "")])
def test_qwen_reward_models(tmp_path, name, system):
    made = Made(tmp_path / name, "Qwen2ForRewardModel", mlp(1))
    last = made.hidden(made.chat_ids([{"role": "system", "content": system}, *chat(QUESTION, ANSWER)]))[-1]
    expected = made.layer("score.2", made.layer("score.0", last).relu()).tolist()
    assert served(made.path)["scores"] == approx(expected, abs=1e-4)
    renamed = made.path.rename(tmp_path / "unnamed")
    assert "--family" in refusal(renamed)
    assert served(renamed, family="worldpm", system=system)["scores"] == approx(expected, abs=1e-4)


def test_qwen_prm(tmp_path):
    made = Made(tmp_path, "Qwen2ForProcessRewardModel", mlp(2))
    steps = ["\nTwo.", *STEPS]
    reply = "".join(f"{step}<extra_0>" for step in steps)
    ids = made.chat_ids([{"role": "system", "content": REASON}, *chat(QUESTION, reply)])
    marked = made.hidden(ids)[torch.tensor(ids) == made.encode("<extra_0>")[0]]
    expected = made.layer("score.2", made.layer("score.0", marked).relu()).softmax(-1)[:, 1].tolist()
    assert step_scores(tmp_path, "\n\n".join(steps)) == approx(expected, abs=1e-4)
    assert len(step_scores(tmp_path, {"steps": ["a<extra_0>b", "c"]})) == 2


@pytest.mark.parametrize("architecture", ["Qwen2ForPrmModel", "Qwen2ForRewardModel"])
def test_skywork_o1_prm(tmp_path, architecture):
    made = Made(tmp_path, architecture, {"v_head.summary.weight": (1, 32), "v_head.summary.bias": 1})
    ids, ends = made.encode(f"<s>{QUESTION}\n"), []
    for step in STEPS:
        ids += made.encode(step) + made.encode("\n")
        ends.append(len(ids) - 1)
    expected = made.layer("v_head.summary", made.hidden(ids)[ends]).sigmoid()[:, 0].tolist()
    assert step_scores(tmp_path, "\n".join(STEPS)) == approx(expected, abs=1e-4)


def test_math_shepherd_from_its_pickled_shards(tmp_path):
    made = Made(tmp_path / "math-shepherd-mistral-7b-prm", None, None, sentencepiece_tokenizer(), "mistral")
    torch.save(load_file(made.path / "model.safetensors"), made.path / "pytorch_model.bin")
    (made.path / "model.safetensors").unlink()
    ids = made.tokenizer.encode(f"{QUESTION} " + "\n".join(f"{step} ки" for step in STEPS))
    good_bad, tag = made.tokenizer.encode("+ -")[1:], made.tokenizer.encode("ки")[-1]
    # The tag shares a word with the newline after it, so the tokenizer must have kept it whole.
    assert ids.count(tag) == 3
    expected = made.logits(ids)[:, good_bad].softmax(-1)[:, 0][torch.tensor(ids) == tag].tolist()
    assert step_scores(made.path, "\n".join(STEPS)) == approx(expected, abs=1e-4)
    assert len(step_scores(made.path, {"steps": ["a ки b", "ки"]})) == 2


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for head in ("sequence", "causal"):
        folder = Path(tiny.save(tmp_path / head, head=head))
        (folder / "model.safetensors").unlink()
        torch.save({"score.weight": Payload()}, folder / "pytorch_model.bin")
        assert "cannot load" in refusal(folder) and not (tmp_path / "ran").exists()


def test_rlhflow_prm(tmp_path):
    made = Made(tmp_path / "Llama3.1-8B-PRM-Deepseek-Data", None, None, tiny.byte_tokenizer(LLAMA), "llama")
    conversation, expected = [], []
    for n, step in enumerate(STEPS):
        conversation += chat(step.strip() if n else f"{QUESTION} {step.strip()}", "+")
        logits = made.logits(made.chat_ids(conversation))[-3, made.encode("+") + made.encode("-")]
        expected.append(logits.softmax(-1)[0].item())
    assert step_scores(made.path, "\n\n".join(STEPS)) == approx(expected, abs=1e-4)


def test_nemotron(tmp_path):
    made = Made(tmp_path / "Llama-3.1-Nemotron-70B-Reward-HF", None, None, tiny.byte_tokenizer(LLAMA), "llama")
    ids = torch.tensor([made.chat_ids(chat(QUESTION, ANSWER))])
    generated = made.model.generate(ids, max_new_tokens=1, return_dict_in_generate=True, output_scores=True)
    assert served(made.path)["scores"] == approx([generated.scores[0][0][0].item()], abs=1e-4)


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "plain"])
def test_openrlhf(tmp_path, template):
    tokenizer = tiny.byte_tokenizer(template, pad="<|im_end|>", adds_bos=True)
    facts = {"value_head_prefix": "value_head", "mean": 2.0, "std": 4.0}
    made = Made(tmp_path, "RewardModel", {"value_head.weight": (1, 32)}, tokenizer, "llama", **facts)
    text = tokenizer.apply_chat_template(chat(QUESTION, "4\n"), tokenize=False) if template else f"{QUESTION}4\n"
    text = text.rstrip("\n")
    text += "" if text.endswith("<|im_end|>") else " <|im_end|>"
    raw = made.layer("value_head", made.hidden(made.encode(text))[-1]).item()
    assert served(tmp_path, "4\n")["scores"] == approx([raw], abs=1e-4)
    assert served(tmp_path, "4\n", standardize=True)["scores"] == approx([(raw - 2) / 4], abs=1e-4)
    assert "not both" in refusal(tmp_path, standardize=True, mean=2)


def test_armorm(tmp_path):
    sizes = [32, 16, 16, 16, 19]
    shapes = {"regression_layer.weight": (19, 32), "reward_transform_matrix": (19, 19), "gating.logit_scale": 1}
    for n in range(4):
        shapes |= {f"gating.layers.{n}.weight": (sizes[n + 1], sizes[n]), f"gating.layers.{n}.bias": sizes[n + 1]}
    made = Made(tmp_path, "LlamaForRewardModelWithGating", shapes, tiny.byte_tokenizer(LLAMA), "llama")
    prompt = [*chat("Hello", "Hi"), {"role": "user", "content": QUESTION}]
    ids, pattern = made.chat_ids(chat(prompt, ANSWER)), made.encode("<|im_end|><|im_start|>assistant\n")
    hidden = made.hidden(ids)
    gate = hidden[max(n for n in range(len(ids)) if ids[n : n + len(pattern)] == pattern)]
    for n in range(4):
        gate = made.layer(f"gating.layers.{n}", gate.relu() if n else gate)
    weights = (gate / 10).softmax(-1) * made.head["gating.logit_scale"]
    objectives = made.layer("regression_layer", hidden[-1])
    again = {"path": str(tmp_path), "objectives": {"helpsteer-verbosity": -2}}
    with serving({"own": tmp_path, "again": again}) as server:
        reply, weighed = (server.ask(model=name, prompt=prompt, completion=ANSWER) for name in ("own", "again"))
    assert weighed["scores"] == approx([-2 * objectives[4].item()], abs=1e-4)
    assert reply["scores"] == approx([(weights @ (objectives @ made.head["reward_transform_matrix"])).item()], abs=1e-4)
    shown = reply["details"][0]["objectives"]
    assert list(shown.values()) == approx(objectives.tolist(), abs=1e-4) and list(shown)[10] == "beavertails-is_safe"


def test_a_value_head_is_served_raw(tmp_path):
    made = Made(tmp_path, "Qwen2ForCausalLM", {"v_head.summary.weight": (1, 32), "v_head.summary.bias": 1})
    assert "--kind" in refusal(tmp_path)
    values = made.layer("v_head.summary", made.hidden(made.chat_ids(chat(QUESTION, ANSWER))))[:, 0]
    expected = values[-len(made.encode(ANSWER)) - 2 : -1].tolist()
    assert served(tmp_path, kind="value")["details"][0]["tokens"]["values"] == approx(expected, abs=1e-4)


@pytest.mark.parametrize("adapted", [False, True], ids=["whole", "lora"])
def test_a_value_head_in_a_file_of_its_own(tmp_path, adapted):
    folder = Path(tiny.save(tmp_path / "base", head="causal"))
    model, plain = AutoModelForCausalLM.from_pretrained(folder), Plain(folder)
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
        model.save_pretrained(folder := tmp_path / "adapter")
    ids = torch.tensor([plain.encode(plain.chat_text(QUESTION, ANSWER))])
    last, fingerprints = model(ids, output_hidden_states=True).hidden_states[-1][0, -1], set()
    for bias in (0.0, 1.0):
        head = {"v_head.summary.weight": torch.linspace(-1, 1, 32)[None], "v_head.summary.bias": torch.tensor([bias])}
        save_file(head, folder / "value_head.safetensors")
        reply = served(folder)
        assert reply["scores"] == approx([(head["v_head.summary.weight"] @ last).item() + bias], abs=1e-4)
        fingerprints.add(reply["fingerprint"])
    assert len(fingerprints) == 2


def test_a_stated_recipe(tmp_path):
    made = Made(tmp_path, "ProcessRewardModel", {"head.weight": (3, 32), "head.bias": 3})
    recipe = {"kind": "prm", "head": ["head"], "classes": ["wrong", "neutral", "correct"], "rendering": "plain"}
    recipe |= {"add_bos": False, "step_opener": "\nReasoning trace:\n", "step_marker": "\n<step>\n"}
    ids, ends = made.encode(f"{QUESTION}\nReasoning trace:\n"), []
    for step in STEPS:
        ids += made.encode(step) + made.encode("\n<step>\n")
        ends.append(len(ids) - 1)
    expected = (1 - made.layer("head", made.hidden(ids)[ends]).softmax(-1)[:, 0]).tolist()
    assert step_scores(tmp_path, {"steps": STEPS}, **recipe) == approx(expected, abs=1e-4)
    assert "no weight named score.weight" in refusal(tmp_path, **recipe | {"head": ["score"]})
    assert "does not fit" in refusal(tmp_path, **recipe | {"head": ["head", "head"]})
    assert "no family 'nope'" in refusal(tmp_path, family="nope")


def test_token_logits_of_a_tied_and_capped_model(tmp_path):
    tiny.save(tmp_path, "gemma2", "causal", final_logit_softcapping=0.7)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    ids = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat(QUESTION, ANSWER), return_tensors="pt")
    expected = model(ids["input_ids"]).logits[0, -1, 77].item()
    assert served(tmp_path, kind="bt", head_tokens=[77])["scores"] == approx([expected], abs=1e-4)
    assert "is not one token" in refusal(tmp_path, kind="bt", head_tokens=["~~~"])


def test_tulu_gets_no_bos_that_its_training_did_not_add(tmp_path):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token if loop.last else '\n' }}{% endfor %}"
    )
    plain = Plain(tiny.save(tmp_path, tokenizer=tiny.byte_tokenizer(template, adds_bos=True)))
    expected = plain.logits(plain.encode(f"<|user|>\n{QUESTION}\n<|assistant|>\n{ANSWER}<|im_end|>")).tolist()
    assert served(tmp_path)["scores"] == approx(expected, abs=1e-4)


@pytest.mark.parametrize("task", ["SEQ_CLS", "TOKEN_CLS"])
def test_a_lora_adapter_with_its_head(tmp_path, task):
    base = tiny.save(tmp_path / "base", head="causal", pad_token_id=None)
    tokenizer = tiny.byte_tokenizer(pad="<|im_end|>", template=LLAMA)
    loader = AutoModelForSequenceClassification if task == "SEQ_CLS" else AutoModelForTokenClassification
    model = loader.from_pretrained(base, num_labels=1 + (task == "TOKEN_CLS"), pad_token_id=tokenizer.pad_token_id)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type=task, init_lora_weights=False)).eval()
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    tokenizer.save_pretrained(adapter)
    if task == "SEQ_CLS":
        ids = tokenizer.apply_chat_template(chat(QUESTION, ANSWER), return_tensors="pt")["input_ids"]
        expected = adapted(ids).logits.item()
    else:
        ids = torch.tensor([[1, *(token for text in (QUESTION, ANSWER, "\n") for token in tokenizer.encode(text))]])
        expected = adapted(ids).logits[0, -1].softmax(-1)[1].item()
    assert served(adapter)["scores"] == approx([expected], abs=1e-4)
    assert "does not fit" in refusal(
        adapter, backbone=tiny.save(tmp_path / "deeper", head="causal", num_hidden_layers=4)
    )
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file(
        {name: weight for name, weight in weights.items() if "lora" in name}, adapter / "adapter_model.safetensors"
    )
    assert "holds no head" in refusal(adapter)


def test_a_model_spread_over_one_device_keeps_its_path(folders, monkeypatch):
    monkeypatch.setattr("rewardserve.engine.host.choose_device", lambda _: torch.device("cpu"))
    with serving(folders["bt"], device="spread") as server:
        assert server.models()["only"]["path"] == "packed"
        assert server.scores(prompt="?", completion="a") == approx([Plain(folders["bt"]).score("?", "a")], abs=1e-4)
