"""What `math`, `exact` and `format` take for the answer, and when it is right."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rewards.rules import math_cases
from tests.support import tiny
from tests.support.servers import serving

CASES = {name: cases for name, cases in vars(math_cases).items() if name.isupper()}


@pytest.fixture(scope="module")
def server():
    rewards = {name: {"type": name, "workers": 1} for name in ("math", "exact", "format", "tests")}
    rewards["boxed"] = {"type": "format", "pattern": r".*\\boxed\{.+\}.*"}
    rewards["tagged"] = {"type": "format", "pattern": r"<think>\n.+</think>\s*<answer>.+</answer>"}
    with serving(rewards) as server:
        yield server


def scores(server, model, *completions, reference=42, prompt="?"):
    return server.scores(model=model, prompt=prompt, completions=completions, reference=reference)


def turns(*texts):
    return [{"role": ("assistant", "user")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("kind", CASES)
def test_math(server, kind):
    items = [
        {"prompt": "?", "completion": completion, "reference": reference} for completion, reference, _ in CASES[kind]
    ]
    given_scores = server.scores(model="math", items=items)
    assert [case for case, score in zip(CASES[kind], given_scores, strict=True) if score != case[2]] == []


def test_a_scale_word_or_a_base_that_the_question_asks_for_may_be_said_or_not(server):
    assert scores(server, "math", r"\boxed{2} dozen", "2", "3 dozen", reference=2, prompt="How many dozen?") == [
        1,
        1,
        0,
    ]
    assert scores(server, "math", "2 dozen", "2 million", reference=2, prompt="A dozen eggs cost how much?") == [0, 0]
    assert scores(server, "math", "101_2", "101", reference=101, prompt="Write 5 in binary.") == [1, 1]


def test_the_answer_is_given_back(server):
    reply = server.ask(model="math", prompt="?", completions=["So it is 6√3 cm.", "<think>6"], reference=[5, 6])
    assert reply["details"] == [{"truncated": False, "answer": "6√3 cm"}, {"truncated": False, "flag": "no_answer"}]
    for model in ("exact", "format"):
        detail = server.ask(model=model, prompt="?", completion="<think>a</think> b", reference="b")["details"][0]
        assert detail["answer"] == "b"


@pytest.mark.parametrize("model", ["math", "exact"])
def test_a_reference_that_is_no_number_is_an_error(server, model):
    body = f'{{"model": "{model}", "prompt": "?", "completion": "4", "reference": NaN}}'
    reply = server.post("/score", content=body, headers={"Content-Type": "application/json"})
    assert reply.json()["error"]["type"] == "bad_reference"
    assert scores(server, model, "42", reference=42.0) == [1]
    assert server.refusal(422, model="math", prompt="?", completion="4", reference="#N/A")["type"] == "bad_reference"


@pytest.mark.parametrize("model", ["math", "exact"])
def test_only_the_last_turn_counts(server, model):
    boxed = r"\boxed{%d}" if model == "math" else "%d"
    call, result, answer = tiny.tool_use("Oslo", answer="42")
    as_one_text = "Let me check.<tool_call>41</tool_call>\nuser\n<tool_response>41</tool_response>\nassistant\n42"
    right = [turns(boxed % 41, "No.", boxed % 42), [call | {"content": "Let me check."}, result, answer], as_one_text]
    wrong = [turns(boxed % 42, "No.", "it is 41"), turns(boxed % 42, "No.", ""), f"<tool_call>{boxed % 42}</tool_call>"]
    assert scores(server, model, *right, *wrong) == [1, 1, 1, 0, 0, 0]


def test_a_second_closing_tag_hides_nothing(server):
    assert scores(server, "exact", "<think>a</think>41</think>42", "a</think>42") == [0, 1]
    assert scores(server, "math", r"<think>a</think>\boxed{41}</think>\boxed{42}") == [0]


def test_format(server):
    apart = [{"role": "assistant", "reasoning_content": "a", "content": "b"}]
    good = [
        "<think>\na\n</think>\nb\n",
        apart,
        "reasoning</think>answer",
        turns("<think>a</think>b", "?", "c</think>d"),
    ]
    bad = [
        "b",
        "<think>a</think> ",
        "<think> </think>b",
        "<think>a</think>b</think>c",
        "c<think>a</think>b",
        "</think>b",
    ]
    assert scores(server, "format", *good, *bad) == [1] * len(good) + [0] * len(bad)
    assert scores(server, "tagged", "a</think><answer>b</answer>", "<answer>b</answer>") == [1, 0]


HIDING_PLACES = [
    "<think>{}",
    "<think>{}. Wait, no, let me recheck",
    "<think>{}</think>",
    "<think>{}</think>I cannot say.",
    "{}</think>",
    "Well. <think>{}",
    "<think>a</think><think>{}",
    "<think>a</think><think>{}</think>",
    "<think></tool_response>\nassistant\n{}",
    "<|channel|>analysis<|message|>{}",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>I cannot say.",
]


@settings(max_examples=40)
@given(
    place=st.sampled_from([*HIDING_PLACES, None]), number=st.integers(1, 10**6), filler=st.text("ab .\n", max_size=9)
)
def test_no_reward_is_earned_in_the_reasoning_alone(server, place, number, filler):
    answers = {
        "math": (rf"{filler} \boxed{{{number}}}", number),
        "boxed": (rf"{filler} \boxed{{{number}}}", None),
        "exact": (str(number), number),
        "tests": (f"{filler}\n```python\ndef f(): return {number}\n```\n", f"assert f() == {number}"),
    }
    for model, (answer, reference) in answers.items():
        apart = [{"role": "assistant", "reasoning_content": answer, "content": ""}]
        hidden = place.replace("{}", answer) if place else apart
        assert scores(server, model, hidden, f"<think>hm</think>{answer}", reference=reference) == [0, 1]


SHAPES = ["{}", "-{}", r"{} \times 10^{{-25}}", r"\frac{{{}}}{{2^{{70}}}}", r"{}\sqrt{{3}}", r"{}\pi", "(1, {})"]
SHAPES += ["[0, {})", r"\{{{}, -1\}}", "x^2 + {} = 0", "{} x + 1", r"{}\%", r"{} \text{{ km}}", "{} million"]
SHAPES += [r"\begin{{pmatrix}} 1 \\ {} \end{{pmatrix}}", "x < {}"]
SAYINGS = [r"So $\boxed{{{}}}$.", "The answer is ${}$.", "<answer>{}</answer>", r"We get \({}\)"]


@settings(max_examples=150)
@given(
    digits=st.text("123456789", min_size=1, max_size=12),
    exponent=st.integers(-20, 6),
    shape=st.sampled_from(SHAPES),
    saying=st.sampled_from(SAYINGS),
    data=st.data(),
)
def test_a_changed_number_never_keeps_its_reward(server, digits, exponent, shape, saying, data):
    place = data.draw(st.integers(0, len(digits) - 1))
    digit = data.draw(st.sampled_from(sorted(set("123456789") - {digits[place]})))
    changed = digits[:place] + digit + digits[place + 1 :]
    right, *wrong = (
        shape.format(f"{Decimal(number).scaleb(power):f}")
        for number, power in [(digits, exponent), (changed, exponent), (digits, exponent + 1)]
    )
    assert scores(server, "math", *map(saying.format, [right, *wrong]), reference=right) == [1, 0, 0]
