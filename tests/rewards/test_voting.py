"""`/rerank` with `vote`."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from rewardserve.client import Client
from rewardserve.rewards.rules.math import finding, unreferenced
from rewardserve.rewards.rules.math.notation import tidy
from tests.rewards.rules import math_cases
from tests.support.servers import serving


@pytest.fixture(scope="module")
def voters(tmp_path_factory, folders):
    (own := tmp_path_factory.mktemp("own") / "own.py").write_text(
        "def given(completion, metadata): return metadata[completion] if metadata else 1"
    )
    rewards = {"given": {"type": "python", "function": f"{own}:given", "default": True, "failure_score": 99}}
    with serving(rewards | {"bt": folders["bt"]}) as server:
        yield server


def vote(server, scores, **more):
    return server.ask(
        "/rerank", **{"prompt": "?", "completions": list(scores), "metadata": scores, "vote": True} | more
    )


def test_weaker_voices_outvote_the_best_score(voters):
    scores = {"It is 7.": 0.9, r"\boxed{\frac12}": 0.5, "I cannot tell, sorry about that.": 1, "答案是 0.5": 0.6}
    reply = vote(voters, scores)
    assert [(each["share"], each["indices"]) for each in reply["votes"]] == [(approx(0.55), [3, 1]), (0.45, [0])]
    assert [each["index"] for each in reply["ranking"]] == [3, 1, 0, 2] and reply["weighing"] == "sum"
    assert vote(voters, scores, top_k=1)["ranking"] == [{"index": 3, "score": 0.6}]
    assert "votes" not in vote(voters, scores, vote=False)
    with Client(voters.url) as client:
        assert client.vote("?", list(scores), metadata=scores) == reply["votes"]


def test_a_negative_score_never_counts_against_its_answer(voters):
    scores = {"4": -1, "So 4": -1, "4.0": -1, "5": -0.5}
    reply = vote(voters, scores)
    assert reply["votes"][0]["share"] == approx(3 / (3 + math.exp(0.5))) and reply["weighing"] == "softmax"
    assert vote(voters, scores, vote="majority")["votes"][0]["share"] == 0.75
    body = {"prompt": "?", "completions": list(scores), "metadata": scores, "vote": "sum"}
    assert "needs scores of 0 or more" in voters.refusal(422, "/rerank", **body)["message"]
    assert vote(voters, scores, model="bt")["weighing"] == "softmax"


@pytest.mark.parametrize(
    "groups",
    [
        [["The answer is (B).", r"\boxed{B}", "Of the 4, I pick **B**", "答案是B", "B. 42"], ["Answer: C", "C"]],
        [["Yes", "After 3 checks, the answer is yes."], ["No.", r"\boxed{\text{no}}"]],
        [[r"\boxed{2x+2}", r"\boxed{2(x+1)}"], [r"\boxed{2x}"], [r"\boxed{a+b}", r"\boxed{b+a}"], [r"\boxed{a}"]],
        [["It costs $1,000.", "#### 1000", r"\boxed{10^3}"], ["It is 1000 or 100."], ["100"]],
        [[r"\boxed{(1, 2)}", r"\boxed{(1.0,2)}"], [r"\boxed{(2, 1)}"], [r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt2}"]],
        [["A 5 kg bag makes 7.", "I. First we add.\nII. It is 7.", "So 7 is the total: done"], ["A"]],
        [["<think>It is 5.</think>4", "4"], ["5"]],
        [[r"\boxed{xy}", r"\boxed{yx}"], [r"\boxed{\pi}", r"The answer is $\pi$"], [r"\boxed{e}", r"\boxed{e^1}"]],
    ],
)
def test_equal_answers_are_one(voters, groups):
    completions = [text for group in groups for text in group]
    votes = voters.ask("/rerank", prompt="?", completions=completions, vote=True)["votes"]
    assert sorted([completions[n] for n in each["indices"]] for each in votes) == sorted(groups)


def test_what_is_bad_cut_off_or_endless_has_no_voice(voters):
    scores = {
        r"\boxed{9^{9^{9^{9}}}}": 5,
        "<think>It is 5": 5,
        r"\boxed{5": 5,
        "Let me think": 5,
        "1/2": 0.1,
        "0.5": 0.1,
    }
    reply = vote(voters, scores, completions=[*scores, "The function fails on 5"], metadata=scores | {"0": 0, "1": 0})
    assert [each["indices"] for each in reply["votes"]] == [[4, 5]] and reply["scores"][-1] == 99
    assert vote(voters, {}, completions=["It is 5", "5</think>4"], think_opened=True)["votes"][0]["answer"] == "4"
    assert vote(voters, {})["votes"] == []
    assert "at most 4096" in voters.refusal(422, "/rerank", prompt="?", completions=[""] * 4097, vote=True)["message"]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["{}", "{}.0", r"\frac{{{}0}}{{10}}"]), st.integers(0, 9)))
)
def test_each_answer_weighs_the_sum_of_its_scores(voters, voices):
    scores = {rf"Try {n}: \boxed{{{form.format(value + 1)}}}": score for n, (value, form, score) in enumerate(voices)}
    totals = [sum(score for own, _, score in voices if own == value) for value in {value for value, *_ in voices}]
    shares = [each["share"] for each in vote(voters, scores)["votes"]]
    assert shares == approx([total / (sum(totals) or 1) for total in sorted(totals, reverse=True)])


def test_the_quick_comparison_parts_no_answers_that_the_rule_holds_equal():
    tables = math_cases.VALUES, math_cases.UNITS_SCALES_AND_TIMES, math_cases.LETTERS_AND_WORDS, math_cases.PROSE
    for reply, reference, is_right, *_ in (case for table in tables for case in table):
        if is_right and isinstance(reference, str):
            readings = [tidy(text) for text in (reference, *finding.final_answers(reply)[:1])]
            assert not unreferenced._plainly_differ(readings[0], readings[-1]), (reply, reference)
    assert unreferenced._plainly_differ(r"y=\frac{\sin(2x)}{x}", r"y=\frac{\sin(3x)}{x}")
