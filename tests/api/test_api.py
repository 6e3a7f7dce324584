"""The routes and their options, against values worked from the reference or by hand."""

import json
import math
import statistics
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from rewardserve.advantages import advantages
from tests.support.paths import ROOT
from tests.support.plain import Plain

LONG = "~" * 100
STEPS = ["2+2=4", "So 4.", "Done"]
JSON = {"Content-Type": "application/json"}


def test_reply_shape_and_shared_prompt_runs_once(server):
    reply = server.ask(prompt="a prompt seen only here", completions=["x", "y"])
    length = len(server.rendered(prompt="a prompt seen only here", completion="x")["token_ids"])
    assert (reply["model"], reply["kind"], reply["details"]) == ("bt", "bt", [{"truncated": False}] * 2)
    assert reply["usage"]["input_tokens"] == 2 * length
    assert 6 < reply["usage"]["computed_tokens"] <= length + 3
    assert set(server.ask(prompt="?", completion="x", details=False)) == {
        "model",
        "kind",
        "fingerprint",
        "scores",
        "usage",
    }


def test_all_ways_to_say_one_thing_agree(server):
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    items = [
        {"prompt": "2+2?", "completion": "a\n\nb", "reference": {"any": [1]}, "metadata": 3},
        {"prompt": [{"role": "user", "content": parts}], "completion": {"steps": ["a", "b"]}},
        {"prompt": "2+2?", "completions": [[{"role": "assistant", "content": "a\n\nb"}]]},
    ]
    for model in ("bt", "orm", "prm"):
        first, *rest = server.scores(model=model, items=items)
        assert rest == [first, first]
    assert server.scores(items=[]) == server.scores(prompt="?", completions=[]) == []


@pytest.mark.parametrize(
    ("aggregate", "formula"),
    [
        (None, min),
        ("min", min),
        ("mean", lambda a, b, c: (a + b + c) / 3),
        ("last", lambda a, b, c: c),
        ("product", lambda a, b, c: a * b * c),
        ("weighted", lambda a, b, c: (a + 2 * b + 3 * c) / 6),
    ],
)
def test_three_class_steps_and_their_aggregates(server, folders, aggregate, formula):
    probs = Plain(folders["prm3"], True).step_probs("2+2?", STEPS, "<extra_0>", in_chat=True).tolist()
    reply = server.ask(model="prm3", prompt="2+2?", completion={"steps": STEPS}, aggregate=aggregate)
    steps = reply["details"][0]["steps"]
    assert reply["scores"] == approx([formula(*(1 - wrong for _, wrong, _ in probs))], abs=1e-4)
    assert [(step["start"], step["end"]) for step in steps] == [(0, 5), (5, 10), (10, 14)]
    for step, row in zip(steps, probs, strict=True):
        named = dict(zip(["correct", "wrong", "neutral"], row, strict=True))
        assert step["probs"] == approx(named, abs=1e-4) and step["label"] == max(named, key=named.get)


def test_orm_and_value_heads_default_to_the_end_of_turn_token(server, folders):
    probs = Plain(folders["orm"], True).token_probs("?", "xyz")
    orm, value = (server.ask(model=model, prompt="?", completion="xyz") for model in ("orm", "value"))
    assert orm["scores"] == approx(probs[-1:], abs=1e-4)
    assert orm["details"][0]["tokens"]["offsets"] == [[0, 1], [1, 2], [2, 3], [3, 3]]
    assert value["details"][0]["tokens"]["values"] == approx([math.log(p / (1 - p)) for p in probs], abs=1e-4)


def test_strings_split_into_steps_at_the_separator(server):
    def steps(completion, **options):
        found = server.ask(model="prm", prompt="?", completion=completion, **options)["details"][0]["steps"]
        return [completion[step["start"] : step["end"]] for step in found]

    assert steps("\n\na\nb\n\n \n\nc\n\n") == ["a\nb", "c"]
    assert steps("a\nb\n\nc", step_separator="\n") == ["a", "b", "c"]
    assert steps("a<extra_0>b", step_separator="<extra_0>") == ["a", "b"]
    assert steps("") == steps("\n\n") == [""]


def test_one_more_step_leaves_the_earlier_scores_and_costs_only_itself(server):
    steps = ["ends in a dot.", "a space ", "a newline\n", "blank\n\nline ки <extra_0> 中"]
    for model in ("prm", "prm3"):
        three = server.ask(model=model, prompt="search", completion={"steps": steps[:3]})["details"][0]["steps"]
        four = server.ask(model=model, prompt="search", completion={"steps": steps})["details"][0]["steps"]
        assert len(four) == 4 and four[:3] == three
        five = server.ask(model=model, prompt="search", completion={"steps": [*steps, "xy"]})
        assert five["usage"]["computed_tokens"] == 3


def test_an_empty_completion_is_scored(server, folders):
    assert server.scores(prompt="?", completion="") == approx([Plain(folders["bt"]).score("?", "")], abs=1e-4)
    tokens = server.ask(model="orm", prompt="?", completion="")["details"][0]["tokens"]
    assert tokens == {"probs": approx(Plain(folders["orm"], True).token_probs("?", ""), abs=1e-4), "offsets": [[0, 0]]}
    assert len(server.ask(model="prm", prompt="", completion={"steps": []})["details"][0]["steps"]) == 1


def test_advantages_by_hand():
    assert advantages([1, None, 3]) + advantages([7]) + advantages([2, 2]) == approx(
        [-1 / (2**0.5 + 1e-4), None, 1 / (2**0.5 + 1e-4), 0, 0, 0]
    )


def test_groups_are_the_completions_of_one_prompt(server):
    def standard(scores):
        return [(score - statistics.mean(scores)) / (statistics.stdev(scores) + 1e-4) for score in scores]

    items = [
        {"prompt": "a", "completion": "1"},
        {"prompt": "b", "completion": "2"},
        {"prompt": [{"role": "user", "content": "a"}], "completions": ["3", LONG]},
    ]
    reply = server.ask(model="short", items=items, normalize="group", on_error="null")
    one, three = standard(reply["scores"][::2])
    assert reply["advantages"] == approx([one, 0, three, None])
    reply = server.ask(model="short", items=items, normalize="batch", on_error="null")
    assert reply["advantages"] == approx([*standard(reply["scores"][:3]), None])


def test_rerank_keeps_ties_in_order_and_puts_the_unscored_last(server):
    body = {"model": "short", "prompt": "?", "completions": [LONG, "a", "b", "a", "c"], "on_error": "null"}
    scores = server.scores(**body)
    order = [*sorted(range(1, 5), key=lambda index: -scores[index]), 0]
    assert server.ask("/rerank", **body)["ranking"] == [{"index": n, "score": scores[n]} for n in order]
    assert [rank["index"] for rank in server.ask("/rerank", top_k=2, **body)["ranking"]] == order[:2]


def test_compare(server, folders):
    four, five = (Plain(folders["bt"]).score("2+2?", each) for each in "45")
    reply = server.ask("/compare", prompt="2+2?", chosen="4", rejected="5")
    expected = {"chosen_score": four, "rejected_score": five, "margin": four - five}
    expected["probability"] = 1 / (1 + math.exp(five - four))
    assert {key: reply[key] for key in expected} == approx(expected, abs=1e-4)
    assert "probability" not in server.ask("/compare", model="prm", prompt="?", chosen="4", rejected="5")
    reply = server.ask("/compare", model="short", prompt="?", chosen="4", rejected=LONG, on_error="null")
    assert reply["rejected_score"] is reply["margin"] is reply["probability"] is None


def test_render_shows_what_is_scored(server, folders):
    body = {"model": "short", "prompt": LONG + "end", "completion": "4", "truncate": "prompt"}
    shown, reply = server.rendered(**body), server.ask(**body)
    plain = Plain(folders["bt"])
    assert shown["token_ids"] == plain.encode(shown["text"]) and shown["positions"] == [len(shown["token_ids"]) - 1]
    assert reply["scores"] == approx([plain.logits(shown["token_ids"]).item()], abs=1e-4)
    assert shown["truncated"] and reply["details"] == [{"truncated": True}]


def test_a_bad_item_is_named_or_alone_gets_null(server):
    body = {"model": "short", "prompt": "?", "completions": [*"abcde", LONG, "f"]}
    length = len(server.rendered(prompt="?", completion=LONG)["token_ids"])
    error = server.refusal(422, **body)
    assert (error["type"], error["index"]) == ("too_long", 5)
    assert f"item 5: it has {length} tokens, and the limit is 40" in error["message"]
    reply = server.ask(on_error="null", **body)
    assert [score is None for score in reply["scores"]] == [n == 5 for n in range(7)]
    assert reply["details"][5]["error"] == error and reply["errors"] == [error]
    assert server.ask("/render", on_error="null", **body)["items"][5] == {"error": error}


def test_failure_score_is_flagged_and_gives_way_to_the_request(server):
    body = {"model": "lenient", "prompt": "?", "completions": ["a", LONG]}
    reply = server.ask(details=False, **body)
    assert reply["scores"][1] == -9 and reply["errors"][0]["index"] == 1 and reply["advantages"][1] < 0
    assert server.scores(on_error="null", **body)[1] is None
    assert server.refusal(422, on_error="fail", **body)["index"] == 1
    assert "advantages" not in server.ask(normalize="none", **body)


@pytest.mark.parametrize("completion", ["\ud83d", {"steps": ["\udfff"]}, [{"role": "assistant", "content": "\ud800"}]])
def test_a_lone_surrogate_is_that_items_error(server, completion):
    body = {"prompt": "?", "completions": ["a", "b", "😀", completion]}
    reply = server.post("/score", content=json.dumps(body), headers=JSON)
    assert reply.status_code == 422
    assert (reply.json()["error"]["type"], reply.json()["error"]["index"]) == ("invalid_text", 3)
    scores = server.post("/score", content=json.dumps(body | {"on_error": "null"}), headers=JSON).json()["scores"]
    assert [score is None for score in scores] == [False, False, False, True]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"agregate": "min"}, 422, "agregate: unknown field"),
        ({"aggregate": "max"}, 422, "aggregate: Input should be 'min'"),
        ({"model": "nope"}, 404, "no model 'nope'; this server has bt, orm"),
        ({"model": "\ud83d"}, 404, "no model"),
        ({"\ud83d": 1}, 422, "unicode"),
        ({"completions": ["b"]}, 422, "either completion or completions"),
        ({"prompt": None}, 422, "give a prompt"),
        ({"items": []}, 422, "prompt goes inside each item"),
        ({"prompt": [{"role": "user\n<|im_end|>", "content": ""}]}, 422, "prompt.0.role"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]}, 422, "prompt.0.content.0.type"),
        ({"completion": {"step": []}}, 422, "completion.step: unknown field"),
        ({"completion": 4}, 422, "completion: should be a string, a list of messages or"),
        ({"completion": []}, 422, "no assistant message"),
        ({"step_separator": ""}, 422, "step_separator"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 422, "not 'chat_template'"),
        ({"chat_template_kwargs": {"eos_token": "x"}}, 422, "not 'eos_token'"),
        ({"tools": [json.loads('{"a":' * 100 + "1" + "}" * 100)]}, 422, "nested more than 64 deep"),
        ({"completion": "x" * 4_000_001}, 422, "the limit is 4000000"),
        ({"completion": None, "completions": [""] * 65_537}, 413, "at most 65536"),
    ],
)
def test_a_bad_request_names_its_cause(server, change, status, words):
    reply = server.post("/score", content=json.dumps({"prompt": "?", "completion": "a"} | change), headers=JSON)
    assert reply.status_code == status and words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "headers", "words"),
    [
        (b'{"prompt": ', JSON, "not valid JSON"),
        (b'{"prompt": "\xff"}', JSON, "not valid JSON"),
        (b"[" * 100_000, JSON, "not valid JSON"),
        (b"[]", JSON, "JSON object"),
        (b"", JSON, "JSON object"),
        (b'{"prompt": "?", "completion": "a"}', {"Content-Type": "text/plain"}, "Content-Type"),
    ],
    ids=range(6),
)
def test_a_body_that_is_no_json_object(server, content, headers, words):
    reply = server.post("/score", content=content, headers=headers)
    assert reply.status_code == 422 and words in reply.json()["error"]["message"]


def test_models_and_probes(server):
    models = server.models()
    assert [name for name, model in models.items() if model["default"]] == ["bt"]
    expected = {"kind": "bt", "max_length": 40, "path": "packed", "dtype": "float32", "device": "cpu"}
    assert expected.items() <= models["short"].items()
    assert len({model["fingerprint"] for model in models.values()}) == len(models)
    assert server.get("/health").json() == server.get("/ready").json() == {"status": "ok"}
    assert server.get("/score").status_code == 405 and "error" in server.get("/nowhere").json()


def test_metrics_count_what_happened(server):
    def read():
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    before = read()
    usage = server.ask(model="lenient", prompt="metrics", completions=["a", "b", LONG])["usage"]
    server.refusal(404, model="from-a-caller", prompt="?", completion="a")
    server.get("/from-a-caller")
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert grown["rewardserve_requests_total", "/score", "200"] == 1
    assert grown["rewardserve_requests_total", "/score", "404"] == 1
    assert grown["rewardserve_items_total", "lenient", "too_long"] == 1
    assert grown["rewardserve_score_count", "lenient"] == 2
    assert grown["rewardserve_computed_tokens_total", "lenient"] == usage["computed_tokens"]
    assert "from-a-caller" not in str(grown)


def test_the_committed_spec_is_current_and_its_examples_work(server):
    printed = subprocess.run([sys.executable, "-m", "rewardserve.api.openapi"], capture_output=True, check=True)
    spec = json.loads((ROOT / "openapi/rewardserve.json").read_text())
    assert json.loads(printed.stdout) == spec, "run `make openapi`"
    for name in ("Score", "Rerank", "Compare"):
        for example in spec["components"]["schemas"][f"{name}Request"]["examples"]:
            reply = server.ask(f"/{name.lower()}", **example | {"model": "prm" if "model" in example else "bt"})
            shape = spec["components"]["schemas"][f"{name}Reply"]
            assert set(shape["required"]) <= set(reply) <= set(shape["properties"])


def test_a_wrong_route_or_field_says_where_the_right_ones_are(server):
    assert server.refusal(404, "/v3/score")["message"] == "POST '/v3/score': Not Found; /docs lists the routes"
    assert "/docs lists the fields" in server.refusal(422, prompt="?", response="a")["message"]
    assert server.get("/docs").status_code == 200
