"""Clients that were written for vLLM, SGLang, TEI and OpenAI get the numbers of plain transformers."""

import base64

import numpy as np
import openai
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from pytest import approx

from tests.support import tiny
from tests.support.families import Made, mlp
from tests.support.plain import Plain, chat
from tests.support.servers import metric, serving

DOCUMENTS = ["5", "4", "four"]
KEY = {"Authorization": "Bearer sesame"}


def close(values):
    return approx(np.asarray(values).tolist(), abs=1e-4)


def sigmoid(logits):
    return torch.as_tensor(logits).sigmoid().tolist()


@pytest.fixture(scope="module")
def plain(folders):
    return Plain(folders["bt"])


@pytest.fixture(scope="module")
def logits(plain):
    return [plain.score("?", each) for each in DOCUMENTS]


@pytest.fixture(scope="module")
def texts(plain):
    return [plain.chat_text("?", each) for each in DOCUMENTS]


@pytest.fixture(scope="module")
def worldpm(tmp_path_factory):
    return Made(tmp_path_factory.mktemp("peers") / "WorldPM", "Qwen2ForRewardModel", mlp(1))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    raw = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    return tiny.save(tmp_path_factory.mktemp("encoder"), "bert", tokenizer=tiny.pair_tokenizer(), **raw)


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("guard"), labels=2, id2label={0: "safe", 1: "unsafe"})


@pytest.fixture(scope="module")
def keyed(worldpm, encoder, guard):
    rows = {"path": str(worldpm.path)}
    rewards = {
        "rows": rows,
        "scaled": rows | {"mean": 1, "std": 2, "clip": [-0.6, 9], "max_length": 40, "failure_score": -9},
        "encoder": {"path": encoder, "default": True},
        "guard": guard,
    }
    with serving(rewards, api_key="sesame") as server:
        server.headers.update(KEY)
        yield server


def test_pooling_has_a_row_for_each_token_where_vllm_has(keyed, worldpm):
    ids = worldpm.chat_ids(messages := [{"role": "system", "content": ""}, *chat("?", "4")])
    expected = worldpm.layer("score.2", worldpm.layer("score.0", worldpm.hidden(ids)).relu())

    def pooled(model="rows", **body):
        return [each["data"] for each in keyed.ask("/pooling", model=model, **body)["data"]]

    text = worldpm.tokenizer.decode(ids)
    for body in ({"input": text, "add_special_tokens": None}, {"messages": messages, "task": "token_classify"}):
        assert np.allclose(pooled(**body), [expected], atol=1e-4)
    assert pooled(input=ids, task="classify") == [close(expected[-1])]
    [packed] = pooled(input=text, encoding_format="base64", embed_dtype="float16", endianness="big")
    assert np.frombuffer(base64.b64decode(packed), ">f2") == approx(expected[:, 0].numpy(), rel=2e-3, abs=1e-4)
    scaled, failed = pooled("scaled", input=[text, "~" * 99])
    assert np.allclose(scaled, ((expected - 1) / 2).clamp(-0.6, 9), atol=1e-4) and failed == [[-9]]
    assert scaled[-1] == close(keyed.scores(model="scaled", prompt="?", completion="4"))


@pytest.mark.parametrize("route", ["/score", "/v1/score"])
def test_vllms_score(server, plain, logits, route):
    for names in [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]:
        reply = server.ask(route, **dict(zip(names, ["?", DOCUMENTS], strict=True)))
        assert reply["data"] == [{"index": n, "object": "score", "score": close(sigmoid(logits[n]))} for n in range(3)]
    reply = server.ask(route, model="bt", queries=["?", "!"], documents=["5", "4"], use_activation=False)
    assert [each["score"] for each in reply["data"]] == close([logits[0], plain.score("!", "4")])
    tokens = sum(len(plain.encode(plain.chat_text(*pair))) for pair in ["?5", "!4"])
    assert (reply["model"], reply["usage"]) == ("bt", {"prompt_tokens": tokens, "total_tokens": tokens})
    assert server.refusal(400, route, text_1=["?", "!"], text_2=DOCUMENTS)["type"] == "BadRequestError"
    assert server.refusal(400, route, queries="?", documents=[1])["message"].startswith("documents.0: ")


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_vllms_rerank(server, plain, logits, texts, route):
    best = np.argsort(logits)[::-1].tolist()
    reply = server.ask(route, query="?", documents=DOCUMENTS, top_n=2)
    assert reply["results"] == [
        {"index": n, "document": {"text": DOCUMENTS[n]}, "relevance_score": close(sigmoid(logits[n]))} for n in best[:2]
    ]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("bt", len(plain.encode("".join(texts))))
    reply = server.ask(route, query="?", documents="4", use_activation=False, return_documents=False)
    assert reply["results"] == [{"index": 0, "relevance_score": close(logits[1])}]
    assert server.refusal(404, route, model="other", query="?", documents=["4"])["type"] == "NotFoundError"


def test_each_peer_treats_a_cross_encoder_in_its_own_way(keyed, encoder):
    plain = Plain(encoder)
    logit, pair = plain.pair_score("?", "4"), {"query": "?", "documents": ["4"]}
    assert keyed.ask("/score", text_1="?", text_2="4")["data"][0]["score"] == close(logit)
    assert keyed.ask("/rerank", **pair)["results"][0]["relevance_score"] == close(logit)
    assert keyed.ask("/v1/rerank", **pair)["results"][0]["relevance_score"] == close(sigmoid(logit))
    alone = plain.logits(plain.tokenizer("4")["input_ids"]).item()
    predicted = keyed.ask("/predict", inputs=[["?", "4"], ["4"]])
    assert [each["score"] for [each] in predicted] == close(sigmoid([logit, alone]))


def test_two_labels_keep_their_names_and_order(keyed, guard, texts):
    plain = Plain(guard)
    logits = plain.logits(plain.encode(text := texts[0]))
    probs, log_odds = logits.softmax(-1).tolist(), (logits[0] - logits[1]).item()
    ranked = sorted(zip(probs, ["safe", "unsafe"], strict=True), reverse=True)
    for route in ("/classify", "/v1/classify"):
        [datum] = keyed.ask(route, model="guard", input=text)["data"]
        assert datum == {"index": 0, "label": ranked[0][1], "probs": close(probs), "num_classes": 2}
    assert keyed.ask("/pooling", model="guard", input=text)["data"][0]["data"] == close(probs)
    assert keyed.ask("/v1/score", model="guard", items=text, apply_softmax=True)["scores"] == [close(probs)]
    assert keyed.ask("/predict?model=guard", inputs=text) == [{"score": close(p), "label": name} for p, name in ranked]
    assert len(keyed.ask("/predict?model=guard", inputs=text, parameters={"top_k": 1})) == 1
    raw = keyed.ask("/predict?model=guard", inputs=text, raw_scores=True)
    assert raw == [{"score": close(log_odds), "label": "safe"}]
    assert keyed.get("/info?model=guard").json()["model_type"]["classifier"]["label2id"] == {"safe": 0, "unsafe": 1}


def test_sglang(server, plain, logits, texts):
    assert server.ask("/encode", text=texts[0], model="default")["embedding"] == close(logits[:1])
    assert server.ask("/classify", text=texts[0], input=None)["embedding"] == close(logits[:1])
    assert [each["probs"][0] for each in server.ask("/v1/classify", input=texts)["data"]] == close(sigmoid(logits))
    query, rests = texts[0][:17], [text[17:] for text in texts]
    ids = plain.encode(texts[0])
    for body, expected in [
        ({"query": query, "items": rests}, logits),
        ({"query": rests[1], "items": query, "item_first": True}, logits[1:2]),
        ({"query": ids[:3], "items": [ids[3:]]}, logits[:1]),
        ({"items": texts}, logits),
    ]:
        assert server.ask("/v1/score", **body)["scores"] == [close([each]) for each in expected]
    error = server.post("/v1/score", json={"query": [1], "items": ["a"]}).json()
    assert (error["object"], error["code"]) == ("error", 400) and "all text" in error["message"]
    assert server.post("/v1/score", json={"query": "~" * 2**12, "items": [""] * 2**13}).status_code == 413
    assert server.ask("/sglang/v1/rerank", query="?", documents=DOCUMENTS) == [
        {"index": n, "score": close(logits[n]), "document": DOCUMENTS[n], "meta_info": {}}
        for n in np.argsort(logits)[::-1]
    ]


def test_tei(server, logits, texts):
    one = [{"score": close(sigmoid(logits[0])), "label": "LABEL_0"}]
    for inputs in (texts[0], texts[:1], ["?", "5"]):
        assert server.ask("/predict", inputs=inputs, truncate=True) == one
    assert server.ask("/predict", inputs=[["?", "5"]]) == [one]
    assert server.ask("/predict", inputs=["?", "5"], raw_scores=True)[0]["score"] == close(logits[0])
    best = np.argsort(logits)[::-1]
    ranked = server.ask("/rerank", query="?", texts=DOCUMENTS)
    assert ranked == [{"index": n, "score": close(sigmoid(logits[n]))} for n in best]
    ranked = server.ask("/rerank", query="?", texts=DOCUMENTS, raw_scores=True, return_text=True)
    assert ranked == [{"index": n, "score": close(logits[n]), "text": DOCUMENTS[n]} for n in best]
    error = server.post("/rerank?model=short", json={"query": "?", "texts": ["~" * 99], "truncate": True}).json()
    assert error["error_type"] == "Validation" and error["error"].startswith("truncate: ")
    assert server.refusal(422, "/predict", inputs=DOCUMENTS).startswith("inputs: ")


def test_hugging_faces_own_client(server, logits, texts):
    client = InferenceClient(f"{server.url}/predict", provider="hf-inference", token="none")
    assert client.text_classification(texts[0]).score == close(sigmoid(logits[0]))
    assert client.text_classification(texts[0], function_to_apply="none").score == close(logits[0])
    with pytest.raises(HfHubHTTPError, match="function_to_apply"):
        client.text_classification(texts[0], function_to_apply="softmax")
    info = client.get_endpoint_info(model=server.url)
    assert (info["model_id"], info["max_input_length"], list(info["model_type"])) == ("bt", 512, ["reranker"])


def test_openais_own_client(server, keyed, logits, texts):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        for encoding in ({}, {"encoding_format": "float"}):
            data = client.embeddings.create(model="bt", input=texts, **encoding).data
            assert [each.embedding for each in data] == [close([each]) for each in logits]
        packed = client.embeddings.create(model="bt", input=texts[0], encoding_format="base64").data[0].embedding
        assert np.frombuffer(base64.b64decode(packed), np.float32).tolist() == close(logits[:1])
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client.embeddings.create(model="bt", input="a", dimensions=8)
        listed = client.with_options(base_url=f"{keyed.url}/v1", api_key="sesame").models.list()
        limits = [(each.id, each.max_model_len) for each in listed]
        assert limits == [("encoder", 512), ("rows", 512), ("scaled", 40), ("guard", 512)]


def test_a_body_of_ours_stays_ours_whatever_else_it_has(server):
    ours = {"prompt": "?", "completions": ["4"]}
    for route, body in [
        ("/score", ours | {"queries": "?", "documents": "4"}),
        ("/score", {"items": ["4"]}),
        ("/rerank", ours | {"query": "?", "texts": ["4"]}),
        ("/rerank", {"query": "?", "texts": ["4"], "documents": ["5"]}),
    ]:
        assert server.refusal(422, route, **body)["type"] == "invalid_request"
    headers = {"Content-Type": "application/json; charset=utf-8"}
    assert server.post("/score", content='{"text_1": "?", "text_2": "4"}', headers=headers).json()["object"] == "list"


def test_a_field_is_refused_where_it_would_change_the_result(server, texts):
    pair, text = {"query": "~~~", "documents": ["4", "~~"]}, {"input": texts[0]}
    for route, body, field, harmless, harmful in [
        ("/rerank", pair, "instruction", None, "Be strict."),
        ("/score", {"text_1": "?", "text_2": "4"}, "add_special_tokens", True, False),
        ("/classify", text, "padding", "do_not_pad", "max_length"),
        ("/classify", {"text": "a"}, "lora_path", None, "other"),
        ("/classify", text, "text", None, "another"),
        ("/pooling", text, "encoding_format", "float", "bytes"),
        ("/v1/score", {"items": ["a"]}, "label_token_ids", None, [1, 2]),
        ("/v1/score", {"items": ["a"]}, "apply_softmax", False, True),
    ]:
        server.ask(route, **body, **{field: harmless})
        refused = server.post(route, json=body | {field: harmful})
        assert refused.status_code == 400 and f'"{field}: ' in refused.text


def test_every_route_needs_the_key_and_counts_under_its_own_path(keyed):
    spec = keyed.get("/openapi.json").json()["paths"]
    foreign = [(method, path) for path in spec for method in spec[path] if "tags" in spec[path][method]]
    assert {("post", "/predict"), ("get", "/v1/models")} < set(foreign)
    for method, path in foreign:
        assert keyed.request(method, path, headers={"Authorization": ""}).status_code == 401
    before = metric(keyed, "requests_total", route="/rerank", status="200")
    reply = keyed.post("/rerank", json={"query": "?", "texts": ["4"]})
    assert reply.headers["x-fingerprint"] == keyed.models()["encoder"]["fingerprint"]
    assert metric(keyed, "requests_total", route="/rerank", status="200") == before + 1


def test_tei_hears_of_overload_as_429(keyed):
    keyed.traffic.add_bytes(2**40)
    reply = keyed.post("/predict", json={"inputs": ["?", "4"]})
    keyed.traffic.add_bytes(-(2**40))
    assert (reply.status_code, reply.json()["error_type"], reply.headers["retry-after"]) == (429, "Overloaded", "1")
