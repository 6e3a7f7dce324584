"""Conversations through real chat templates: transformers' own text, or else all of the content."""

import json
import random
import re
from datetime import datetime
from itertools import chain, count, islice
from unittest.mock import patch

import pytest

from rewardserve.data.item import Item
from rewardserve.data.sample import as_turns
from rewardserve.model.rendering.policy import Policy
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.spec import Spec
from tests.support import tiny
from tests.support.real_templates import CLOCK, NAMES, WEATHER, call, result, tokenizer_with, turn

# Each text that must reach the model is a word in capitals.
ASK = [turn("user", "QUESTION")]
CALLING = [turn("assistant", tool_calls=[call("OSLO")]), result("SUNNY")]
CONVERSATIONS = {
    "plain": (ASK, [turn("assistant", "ANSWER")], None),
    "multi-turn": (
        [turn("system", "RULES"), turn("user", "HELLO"), turn("assistant", "GREETING"), *ASK],
        [turn("assistant", "ANSWER")],
        None,
    ),
    "developer": ([turn("developer", "RULES"), *ASK], [turn("assistant", "ANSWER")], None),
    "reasoning": (ASK, [turn("assistant", "ANSWER", reasoning_content="THOUGHT")], None),
    "a lone call": (ASK, CALLING[:1], [WEATHER]),
    "call, result, answer": (ASK, [*CALLING, turn("assistant", "ANSWER")], [WEATHER]),
    "a call in the prompt": ([*ASK, *CALLING], [turn("assistant", "ANSWER")], [WEATHER]),
    "everything": (
        [turn("system", "RULES"), *ASK],
        [
            turn("assistant", "REMARK", reasoning_content="PLAN", tool_calls=[call("OSLO"), call("LIMA", 2)]),
            result("SUNNY"),
            result("FOGGY", 2),
            turn("assistant", "ANSWER", reasoning_content="THOUGHT"),
        ],
        [WEATHER, CLOCK],
    ),
}


def renderer_for(name, kind="bt"):
    return Renderer(tokenizer_with(name), Spec(kind=kind, rendering="chat"), 10**6)


def rendered(renderer, prompt, completion, tools):
    return renderer.render(Item(prompt=prompt, completion=completion, tools=tools).samples()[0])


def by_transformers(tokenizer, turns, tools):
    """Empty if the template refuses them."""
    try:
        with patch("transformers.utils.chat_template_utils.datetime", now=lambda: datetime(2024, 7, 26)):
            return tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)
    except Exception:
        return ""


def contents(turns, tools):
    return re.findall("[A-Z]{4,}", json.dumps(turns)) + [tool["function"]["description"] for tool in tools or []]


def as_openai_sends(message):
    if message["role"] != "assistant":
        return message | {"content": [{"type": "text", "text": message["content"], "annotations": None}]}
    calls = [
        each | {"index": 0, "function": each["function"] | {"arguments": json.dumps(each["function"]["arguments"])}}
        for each in message.get("tool_calls", [])
    ]
    empty = {"refusal": None, "annotations": [], "audio": None, "function_call": None}
    own = {"content": message["content"] or None, "reasoning": message.get("reasoning_content"), "tool_calls": calls}
    return {"role": "assistant"} | own | empty


def with_think_tags(message):
    message = dict(message)
    if reasoning := message.pop("reasoning_content", None):
        message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
    return message


def test_there_are_enough_templates():
    assert len(NAMES) >= 25


@pytest.mark.parametrize("name", NAMES)
def test_a_conversation_is_the_templates_own_text_or_else_whole(name):
    renderer = renderer_for(name)
    for title, (prompt, completion, tools) in CONVERSATIONS.items():
        ours, wanted = rendered(renderer, prompt, completion, tools).text, contents(prompt + completion, tools)
        theirs = by_transformers(renderer.tokenizer, prompt + completion, tools)
        if title == "plain" or all(text in theirs for text in wanted):
            assert ours == theirs, title
        assert [text for text in wanted if text not in ours] == [], title
        sent = (list(map(as_openai_sends, side)) for side in (prompt, completion))
        assert rendered(renderer, *sent, json.dumps(tools) if tools else []).text == ours, title
        if title in ("reasoning", "everything"):
            assert rendered(renderer, prompt, list(map(with_think_tags, completion)), tools).text == ours, title


NUMBERING = (
    "{% for m in messages %}{{ loop.index }} {{ m.content }}{{ (m.tool_calls or []) | tojson }}{% endfor %}{{ tools }}"
)


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "gemma4_v10", "qwen3", "llama3_1", "mistral_nemo", None])
def test_a_long_run_of_calls_is_the_templates_own_text(name):
    renderer = (
        renderer_for(name)
        if name
        else Renderer(tiny.byte_tokenizer(NUMBERING), Spec(kind="bt", rendering="chat"), 10**6)
    )
    rounds = [[turn("assistant", tool_calls=[call(f"City {n}", n % 10)]), result(f"{n} °C", n % 10)] for n in range(75)]
    completion = [*chain(*rounds), turn("assistant", "ANSWER")]
    expected = by_transformers(renderer.tokenizer, ASK + completion, [WEATHER])
    assert rendered(renderer, ASK, completion, [WEATHER]).text == expected


def test_the_documented_form():
    text = rendered(renderer_for("smollm2"), *CONVERSATIONS["everything"]).text
    calls = [
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{c}"}}}}\n</tool_call>'
        for c in ("OSLO", "LIMA")
    ]
    turns = [
        ("system", f"RULES\n\n<tools>\n{json.dumps(WEATHER)}\n{json.dumps(CLOCK)}\n</tools>"),
        ("user", "QUESTION"),
        ("assistant", f"<think>\nPLAN\n</think>\n\nREMARK\n{calls[0]}\n{calls[1]}"),
        ("tool", "SUNNY"),
        ("tool", "FOGGY"),
        ("assistant", "<think>\nTHOUGHT\n</think>\n\nANSWER"),
    ]
    assert text == "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    text = rendered(renderer_for("gemma"), *CONVERSATIONS["everything"]).text  # It has only user and model turns.
    assert "</tools>\n\nQUESTION<end_of_turn>" in text
    assert "user\n<tool_response>\nSUNNY\n</tool_response>\n<tool_response>\nFOGGY\n</tool_response><end" in text


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_scores_tokens_reads_the_answer_where_it_is(name):
    renderer = renderer_for(name, "orm")
    for title in ("reasoning", "call, result, answer"):
        item = rendered(renderer, *CONVERSATIONS[title])
        scored = renderer.tokenizer.decode(item.ids[item.positions])
        assert "ANSWER" in scored and "QUESTION" not in scored, title
        assert item.offsets.min() == 0 and item.offsets.max() == len("ANSWER"), title


POLICIES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "llama3_2", "gptoss", "glm4moe", "smollm3"]
POLICIES += ["mistral_nemo", "nemotron_3_nano", "olmo3_instruct", "gemma4"]
IN_OWN_NOTATION = ("qwen3_coder", "gptoss", "nemotron_3_nano", "gemma4")


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("system", [[], [turn("system", "RULES")]])
def test_a_prompt_that_was_rendered_with_tools_is_read_back(name, system):
    tokenizer, tools = tokenizer_with(name), [WEATHER, CLOCK]
    policy = Policy(tokenizer)
    for variables in ({}, {"enable_thinking": False}, {"reasoning_effort": "high"}):
        asked = {"tools": tools, "tokenize": False, "add_generation_prompt": True, **variables}
        sample = policy.sample(tokenizer.apply_chat_template(system + ASK, **asked), "ANSWER", None)
        *instructions, question = as_turns(sample.prompt, "user")
        assert question["content"].removesuffix("/nothink") == "QUESTION" and sample.text.endswith("ANSWER")
        if name in IN_OWN_NOTATION:
            declared = r"(RULES\n\n)?<tools>\n.*Gives the forecast\..*Tells it\..*\n</tools>"
            assert bool(re.fullmatch(declared, instructions[0]["content"], re.DOTALL)[1]) == bool(system)
        else:
            assert (instructions, sample.tools) == (system, tools)


def random_conversation(chance):
    """Any order of turns, with calls that may not be valid. Each text is a word that stands nowhere else."""
    words = (f"W{number}W" for number in count())

    def text():
        return chance.choice(["{}", "{}", " {}\n", "{}<|im_end|>", "{}</think>{}", "<think>{}", ""]).format(
            *islice(words, 2)
        )

    def some_call():
        arguments = chance.choice([{"city": next(words)}, {"a": [next(words), None]}, next(words), {}])
        return {"function": {"name": next(words), "arguments": arguments}} | chance.choice([{}, {"id": "1"}])

    def message(role, has_reasoning):
        if role != "assistant":
            return turn(role, text())
        calls = [some_call() for _ in range(chance.choice([0, 0, 1, 2]))]
        if not has_reasoning:  # A template may drop a prompt's.
            return turn(role, next(words), tool_calls=calls)
        return turn(role, text(), tool_calls=calls, reasoning=chance.choice([None, text()]))

    roles = ["user", "assistant", "assistant", "tool", "system", "developer"]
    prompt = [message(role, False) for role in chance.choices(roles, k=chance.randrange(4))]
    completion = [message(role, True) for role in ["assistant", *chance.choices(roles[:4], k=chance.randrange(4))]]
    return prompt, completion, chance.choice([None, [WEATHER]])


@pytest.mark.parametrize("name", NAMES)
def test_nothing_of_any_conversation_vanishes(name):
    chance, renderers = random.Random(name), [renderer_for(name, kind) for kind in ("bt", "orm")]
    for _ in range(3):
        conversation = random_conversation(chance)
        for renderer in renderers:
            text = rendered(renderer, *conversation).text
            assert set(re.findall(r"W\d+W", json.dumps(conversation))) <= set(re.findall(r"W\d+W", text)), conversation
