"""The client and its adapters, against real servers."""

import asyncio
import pickle
import shutil
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytest import approx

from benchmarks.server import free_port
from rewardserve.client import AsyncClient, Client, Result, ServerError, Unavailable, its_hub, token_rewards, trl, verl
from tests.support.paths import ROOT
from tests.support.plain import Plain, chat
from tests.support.servers import serving


@pytest.fixture(scope="module")
def plain(folders):
    return Plain(folders["bt"])


def test_the_light_package_has_all_that_the_adapters_need(tmp_path, server, plain):
    project = tomllib.loads((ROOT / "client/pyproject.toml").read_text())
    for source, target in project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        (tmp_path / target).parent.mkdir(exist_ok=True)
        copy = shutil.copytree if (ROOT / "client" / source).is_dir() else shutil.copy
        copy(ROOT / "client" / source, tmp_path / target)
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "numpy", "pydantic", "fastapi"]))  # Their imports now fail.
from rewardserve.client import its_hub, trl, verl
assert trl.__file__.startswith({str(tmp_path)!r})
print(*trl.RewardFunction({server.url!r})(["?"], ["a"]))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert float(printed) == approx(plain.score("?", "a"), abs=1e-4)


def test_a_split_job_keeps_together_the_spellings_of_an_earlier_turn(server):
    inline = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHi"}
    apart = {"role": "assistant", "reasoning_content": "Hm.", "content": "Hi"}
    items = [
        {"prompt": [{"role": "user", "content": "a"}, turn, {"role": "user", "content": "b"}], "completion": text}
        for turn, text in [(inline, "four"), (apart, "five")]
    ]
    whole = server.ask(items=items, normalize="group")["advantages"]
    with Client(server.url, request_items=1) as client:
        assert client.score_items(items, normalize="group").advantages == approx(whole, abs=1e-3)
    assert abs(whole[0]) > 0.5


@pytest.mark.parametrize("normalize", ["group", "batch"])
def test_a_split_job_equals_one_request(server, normalize):
    prompts = ["a", "b", [{"role": "user", "content": "a"}], "c", "b", "d"]
    items = [{"prompt": prompt, "completions": [f"{n}", "~" * 50 * (n % 2) + "x"]} for n, prompt in enumerate(prompts)]
    options = {"model": "short", "normalize": normalize, "on_error": "null"}
    whole = server.ask(items=items, **options)
    with Client(server.url, request_items=2, **options) as client:
        split = pickle.loads(pickle.dumps(client)).score_items(items)
        with pytest.raises(ServerError, match="item 5: it has") as caught:
            client.score_items([*items[::2][:2], items[3]], on_error="fail")
    assert (split.errors, split.details) == (whole["errors"], whole["details"]) and len(split.errors) == 3
    assert split.scores == approx(whole["scores"], abs=1e-4) and split.advantages == approx(
        whole["advantages"], abs=1e-3
    )
    assert (caught.value.status, caught.value.type, caught.value.index) == (422, "too_long", 5)
    assert split.ranking[-3:] == [3, 7, 11] and split.usage["input_tokens"] == whole["usage"]["input_tokens"]


def test_the_async_client_serves_any_loop(server, plain):
    client = AsyncClient(server.url)
    for answer in "45":
        assert asyncio.run(client.score("?", answer)).scores == approx([plain.score("?", answer)], abs=1e-4)
    assert asyncio.run(client.models())["prm"]["kind"] == "prm" and asyncio.run(client.score_items([])).scores == []


def test_a_call_outlasts_a_restart_but_not_its_deadline(folders, plain, caplog):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with Client(url, deadline=60) as client, ThreadPoolExecutor(1) as caller:
        for answer in "45":
            call = caller.submit(client.score, "?", [answer])
            time.sleep(0.2)
            assert not call.done()
            with serving(folders["bt"], port=port):
                assert call.result().scores == approx([plain.score("?", answer)], abs=1e-4)
    assert caplog.text.count(f"a call to 127.0.0.1:{port} gave ClientConnectorError; trying again") == 1
    with pytest.raises(Unavailable, match=r"no answer in 0\.2 seconds"):
        Client(url, deadline=0.2).score("?", "4")


def test_adapters(server, plain):
    expected = approx([plain.score("?", "4"), plain.score("?", "5")], abs=1e-4)
    chats = [chat("?", "4"), chat("?", "5")]
    reward = trl.RewardFunction(server.url, model="bt")
    assert (
        reward(prompts=[each[:1] for each in chats], completions=[each[1:] for each in chats], other=[1, 2]) == expected
    )
    outcome, process = its_hub.OutcomeRewardModel(server.url), its_hub.ProcessRewardModel(server.url)
    assert outcome.score(chats) == asyncio.run(outcome.ascore(chats, orchestrator=None)) == expected
    assert outcome.score(chats[0]) == approx(plain.score("?", "4"), abs=1e-4)
    assert process.score("?", ["4", "5"]) == asyncio.run(process.ascore(chats[0][:1], ["4", "5"])) == expected
    row = {"data_source": "x", "ground_truth": np.int64(4), "extra_info": {"prompt": np.array(chats[0][:1])}}
    results = [
        asyncio.run(verl.compute_score(solution_str=s, **row, url=server.url, model="lenient")) for s in ("4", "~" * 99)
    ]
    assert results == [{"score": approx(plain.score("?", "4"), abs=1e-4), "failed": 0}, {"score": -9, "failed": 1}]


def test_token_rewards():
    def result(kind, detail):
        return Result("m", kind, "f", {}, scores=[2.0], details=[detail])

    offsets = [(0, 3), (3, 5), (5, 9), (0, 0)]
    kl = {"beta": 0.5, "logprobs": [-1, -2, -3, -1], "ref_logprobs": [-2, -2, -1, -2]}
    assert token_rewards(result("bt", {}), 0, offsets, **kl) == [-0.5, 0, 1, 1.5]
    steps = result("prm", {"steps": [{"end": 4, "score": 0.5}, {"end": 9, "score": 0.25}]})
    assert token_rewards(steps, 0, offsets, dense=2) == [0, 1, 0.5, 2]
    tokens = result("orm", {"tokens": {"probs": [0.1, 0.2, 0.3, 0.4], "offsets": [[0, 2], [2, 5], [5, 9], [9, 9]]}})
    assert token_rewards(tokens, 0, offsets, dense=1) == [0.2, 0.2, 0.3, 2]
    with pytest.raises(ValueError, match="4 tokens, and 0"):
        token_rewards(steps, 0, offsets, beta=1)
