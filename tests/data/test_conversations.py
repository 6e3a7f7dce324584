"""One rollout gets one score, however it is spelt and whichever way it comes."""

import asyncio
import json
from collections import UserDict, UserList

import pytest
import torch
from pytest import approx
from transformers import AutoModelForSequenceClassification

from rewardserve.client import verl
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.spec import Spec
from rewardtrain.data import to_row
from tests.support import tiny
from tests.support.real_templates import WEATHER, call, result, template, tokenizer_with, turn
from tests.support.servers import serving

ASK = [turn("user", "2+2?")]
THOUGHT = [
    "<think>\nSum, then.\n</think>\n\n4",
    [turn("assistant", "4", reasoning_content="Sum, then.")],
    [turn("assistant", "\n\n4", reasoning="\nSum, then.\n", refusal=None, annotations=[], tool_calls=[])],
    [turn("assistant", [{"type": "text", "text": "4", "image": None}], thinking="Sum, then.")],
    "<|channel|>analysis<|message|>Sum, then.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
    "analysisSum, then.assistantfinal4",
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tokenizer = tiny.byte_tokenizer(template("llama3_1"))
    return tiny.save(tmp_path_factory.mktemp("llama"), tokenizer=tokenizer, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def plain(llama):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(llama), tokenizer_with("llama3_1")

    def score(turns, tools=None):
        ids = tokenizer.apply_chat_template(turns, tools=tools)["input_ids"]
        return approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)

    return score


def serving_policy(llama, name, folder):
    tokenizer_with(name).save_pretrained(folder)
    rewards = {
        "kept": {"path": llama, "default": True},
        "dropped": {"path": llama, "reasoning": "drop", "on_empty": "error", "failure_score": -9},
        "correct": {"type": "math"},
        "format": {"type": "format"},
    }
    return serving(rewards, policy_tokenizer=str(folder))


@pytest.fixture(scope="module")
def qwen(llama, tmp_path_factory):
    with serving_policy(llama, "qwen3", tmp_path_factory.mktemp("policy")) as server:
        yield server


def asked(name, turns, **options):
    return tokenizer_with(name).apply_chat_template(turns, tokenize=False, add_generation_prompt=True, **options)


def test_reasoning_is_kept_or_dropped_in_any_spelling(qwen, plain):
    kept, dropped = (plain([*ASK, turn("assistant", text)]) for text in (THOUGHT[0], "4"))
    body = {"prompt": ASK, "completions": THOUGHT, "reference": "4"}
    assert qwen.scores(**body) == qwen.scores(model="dropped", reasoning="keep", **body) == [kept] * 6
    assert qwen.scores(model="dropped", **body) == qwen.scores(reasoning="drop", **body) == [dropped] * 6
    assert qwen.scores(model="correct", **body) == qwen.scores(model="format", reasoning="drop", **body) == [1] * 6
    assert "Sum" not in qwen.rendered(model="dropped", **body)["text"]
    text = tokenizer_with("llama3_1").apply_chat_template([*ASK, turn("assistant", THOUGHT[0])], tokenize=False)
    for given in ({"input": text}, {"messages": ASK + THOUGHT[2]}):
        assert qwen.ask("/classify", model="dropped", use_activation=False, **given)["data"][0]["probs"] == [dropped]


def test_dropping_reasoning_hides_no_answer(qwen):
    texts = ["<think>a</think>BAD</think>fine", "<think>a</think>BAD<think>b</think>fine", "BAD `<think>` fine"]
    items = qwen.ask("/render", model="dropped", prompt="?", completions=texts)["items"]
    assert all("BAD" in item["text"] and "fine" in item["text"] for item in items)
    assert qwen.scores(model="dropped", prompt="?", completions=["<think>So 4", "<think>4</think>"]) == [-9, -9]


def test_a_qwen_rollout_with_tools_is_scored_by_a_llama_on_every_route(qwen, plain):
    calling = turn("assistant", tool_calls=[call("Oslo")])
    rollout = [calling, result("Sunny"), turn("assistant", "Fine")]
    as_text = call("Oslo") | {"function": {"name": "get_weather", "arguments": json.dumps({"city": "Oslo"})}}
    sent = [turn("assistant", None, tool_calls=[as_text], reasoning="Look."), *rollout[1:]]
    whole, tools = plain(ASK + rollout, [WEATHER]), {"tools": [WEATHER]}
    assert qwen.scores(model="dropped", prompt=ASK, completions=[rollout, sent], **tools) == [whole] * 2
    reply = qwen.ask("/classify", model="dropped", messages=ASK + sent, use_activation=False, **tools)
    assert reply["data"][0]["probs"] == [whole]

    written = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    for history, response, expected in (([], written, plain([*ASK, calling], [WEATHER])), (rollout[:2], "Fine", whole)):
        prompt, response = asked("qwen3", ASK + history, **tools), f"<think>\nLook.\n</think>\n\n{response}<|im_end|>"
        assert qwen.ask("/slime?model=dropped", prompt=prompt, response=response) == expected
        for prompts in ([prompt], None):
            reply = qwen.ask("/get_reward?model=dropped", query=[prompt + response], prompts=prompts)
            assert reply["rewards"] == [expected]


def test_verls_adapter_and_a_training_row_give_the_same_text_as_a_request(qwen, plain):
    tools = UserList([UserDict(WEATHER)])  # Like OmegaConf's, they are no list and no dict.
    row = {"data_source": "x", "ground_truth": None, "extra_info": {"prompt": ASK}}
    scored = asyncio.run(verl.compute_score(solution_str="4", **row, url=qwen.url, tools=tools))
    assert scored["score"] == plain([*ASK, turn("assistant", "4")], [WEATHER])

    renderer = Renderer(tokenizer_with("llama3_1"), Spec(kind="bt", rendering="chat"), 4096)
    expected = qwen.rendered(prompt=ASK, completion=THOUGHT[0], tools=[WEATHER])["token_ids"]
    for completion in THOUGHT:
        values = {"prompt": ASK, "completion": completion, "label": True, "tools": json.dumps([WEATHER])}
        assert renderer.render(to_row(values, 1).samples()[0]).ids.tolist() == expected


def test_gpt_oss_channels(llama, plain, tmp_path):
    with serving_policy(llama, "gptoss", tmp_path) as server:
        prompt, expected = asked("gptoss", ASK, reasoning_effort="low"), plain([*ASK, turn("assistant", THOUGHT[0])])
        assert server.ask("/slime", prompt=prompt, response=THOUGHT[4]) == expected
        for prompts in ([prompt], None):
            assert server.ask("/get_reward", query=[prompt + THOUGHT[4]], prompts=prompts)["rewards"] == [expected]
        body = {"prompt": asked("gptoss", ASK, tools=[WEATHER]), "label": "4"}
        responses = [THOUGHT[4], "<|channel|>analysis<|message|>It is 4"]
        assert [server.ask("/slime?model=correct", response=each, **body) for each in responses] == [1, 0]


def test_a_rollout_that_is_cut_off_in_an_opened_think_has_no_answer(llama, plain, qwen, tmp_path):
    body = {"prompt": ASK, "completions": ["Sum, then.\n</think>\n\n4", "Perhaps it is 4"], "reference": "4"}
    assert qwen.scores(model="correct", **body) == [1, 1]
    assert qwen.scores(model="correct", think_opened=True, **body) == [1, 0]
    with serving_policy(llama, "qwen3_5_think", tmp_path) as server:
        assert server.models()["correct"]["fingerprint"] != qwen.models()["correct"]["fingerprint"]
        assert server.scores(model="correct", **body) == server.scores(model="format", **body) == [1, 0]
        assert server.scores(model="dropped", **body) == [plain([*ASK, turn("assistant", "4")]), -9]
        assert server.scores(**body)[0] == plain([*ASK, turn("assistant", THOUGHT[0])])
        for thinks in (True, False):
            variables = {"enable_thinking": thinks}
            assert server.scores(model="correct", chat_template_kwargs=variables, **body)[1] == (not thinks)
            prompt = asked("qwen3_5_think", ASK, **variables)
            assert server.ask("/slime?model=correct", prompt=prompt, response="It is 4", label="4") == (not thinks)
