"""The families whose heads have several layers, each against its makers' modules. One server holds them all."""

from itertools import pairwise

import pytest
import torch
from pytest import approx
from torch import nn

from rewardserve.config import ModelOptions
from rewardserve.model.formats import read_checkpoint
from tests.support import tiny
from tests.support.families import ANSWER, LLAMA, QUESTION, Made
from tests.support.plain import chat
from tests.support.servers import serving
from tests.support.spoiling import change_config, change_weights, refusal

PROMPT = [*chat("Hello", "Hi"), {"role": "user", "content": QUESTION}]
# Like Gemma's: a BOS, and a newline after the last turn's end.
GEMMA = "{{ bos_token }}" + tiny.CHATML


def stack(*sizes, activation=nn.ReLU):
    layers = [part for pair in pairwise(sizes) for part in (activation(), nn.Linear(*pair))]
    return nn.Sequential(*layers[1:])


def make(path, architecture, modules, model_type="llama", template=LLAMA, others=(), **config):
    """`modules` are saved under their names. A slash stands for a dot."""
    head = nn.ModuleDict(modules).eval().requires_grad_(False)
    weights = {name.replace("/", "."): weight for name, weight in head.state_dict().items()} | dict(others)
    tokenizer = tiny.byte_tokenizer(template, adds_bos=True)
    made = Made(path, architecture, dict.fromkeys(weights, 1), tokenizer, model_type, **config)
    change_weights(path, lambda saved: saved.update(weights))
    made.text = tokenizer.apply_chat_template(chat(PROMPT, ANSWER), tokenize=False)
    return made


def two_layers(path, architecture, model_type="llama"):
    made = make(path, architecture, {"score": (score := stack(32, 32, 1))}, model_type)
    return made, score(made.hidden(made.encode(made.text))[-1]), None


def grm(path, summary, **config):
    made = make(path, "LlamaForCausalLM", {"v_head/summary": summary}, **config)
    change_config(path, auto_map={"AutoModel": "model.AutoModelForCausalLMWithValueHead"})
    return made, summary(made.hidden(made.tokenizer.encode(made.text))[-1]), None


def urm(path):
    score, gate = nn.Linear(32, 10, bias=False), stack(32, 32, 32, 5, activation=nn.SELU)
    made = make(path, "LlamaForSequenceClassificationWithNormal_Weights", {"score": score, "weights/fc": gate})
    last = made.hidden(made.tokenizer.encode(made.text))[-1]
    means = score(last).view(5, 2)[:, 0]
    return made, (means * gate(last)).sum(), means


def qrm(path, architecture, objectives, temperature, first_release=False, **options):
    layers = []
    for n in range(3):
        layers += [nn.Linear(16 if n else 32, 16, bias=False), nn.ReLU(), norm := nn.BatchNorm1d(16)]
        layers += [] if first_release or n == 2 else [nn.Dropout(0.2)]
        for values in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            values.uniform_(0.05, 2)
    gate = nn.Sequential(*layers, nn.Linear(16, objectives))
    quantiles = nn.Linear(32, objectives * 19, bias=False)
    others = {"gating.logit_scale": torch.tensor([1.3])}
    if first_release:
        others["reward_transform_matrix"] = torch.randn(objectives, objectives)
    made = make(path, architecture, {"regression_layer": quantiles, "gating/layers": gate}, others=others, **options)
    between_turns = made.text.partition(QUESTION)[2].partition(ANSWER)[0]
    ids, pattern = made.encode(made.text), made.encode(between_turns)
    hidden = made.hidden(ids)
    at_prompt = hidden[[max(n for n in range(len(ids)) if ids[n : n + len(pattern)] == pattern)]]
    weights = (gate(at_prompt) / temperature).softmax(-1) * 1.3
    means = quantiles(hidden[-1]).reshape(objectives, 19).mean(1)
    means = means @ others["reward_transform_matrix"] if first_release else means
    return made, (weights * means).sum(), means


GATED = "LlamaForRewardModelWithGating"
CASES = {
    "inf-orm": lambda path: two_layers(path, "INFORMForSequenceClassification"),
    "qwen3-rm": lambda path: two_layers(path, "Qwen3ForRewardModel", "qwen3"),
    "grm": lambda path: grm(path, stack(32, 24, 1)),
    "grm.deeper": lambda path: grm(path, stack(32, 24, 24, 1), vhead_layer_type="mlp", vhead_num_layers=2),
    "urm": urm,
    "qrm": lambda path: qrm(path, GATED, 19, 10, first_release=True, num_quantiles=19),
    "qrm.v2": lambda path: qrm(path, GATED, 5, 2, num_quantiles=19, gating_temperature=2),
    "qrm.gemma": lambda path: qrm(
        path, "Gemma2ForQuantileSequenceClassification", 5, 1, model_type="gemma2", template=GEMMA
    ),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    torch.manual_seed(0)
    return {name: case(tmp_path_factory.mktemp(name)) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def server(cases):
    with serving({name: made.path for name, (made, *_) in cases.items()}) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_a_family_gives_its_makers_score(cases, server, name):
    (made, score, objectives), described = cases[name], server.models()[name]
    assert (described["family"], described["path"]) == (name.partition(".")[0], "packed")
    reply = server.ask(model=name, prompt=PROMPT, completions=[ANSWER, "No."])
    assert reply["scores"][0] == approx(score.item(), abs=1e-4)
    if objectives is not None:
        shown = reply["details"][0]["objectives"]
        assert list(shown.values()) == approx(objectives.tolist(), abs=1e-4) and "helpsteer-verbosity" in shown
    for text in (made.text, made.text.removeprefix("<s>")):
        assert server.ask("/classify", model=name, text=text)["embedding"] == approx([score.item()], abs=1e-4)


def test_what_is_not_known_of_a_family_is_not_guessed(cases, tmp_path):
    made, *_ = qrm(tmp_path / "qrm", GATED, 5, 2, num_quantiles=19)
    assert "does not give gating_temperature" in refusal(made.path)
    (tmp_path / "final").symlink_to(cases["grm"][0].path)
    assert "its own code" in refusal(tmp_path / "final")
    assert read_checkpoint(str(tmp_path / "final"), ModelOptions(family="grm")).spec.add_bos
