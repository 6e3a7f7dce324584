"""The dashboard and the alerts, on a real Prometheus."""

import json
import math
import re
import subprocess
from contextlib import suppress
from itertools import accumulate

import httpx
import pytest
import yaml

from benchmarks.server import free_port
from tests.support.paths import ROOT
from tests.support.servers import eventually

DOCKER = ROOT / "docker"


def test_every_query_has_data_on_a_real_prometheus(server, tmp_path):
    """The rules about hacking need minutes of history, and have a test of their own."""
    subprocess.run(["promtool", "check", "config", DOCKER / "prometheus.yml"], check=True, capture_output=True)
    config = (
        (DOCKER / "prometheus.yml")
        .read_text()
        .replace("15s", "200ms")
        .replace("alerts.yml", str(DOCKER / "alerts.yml"))
    )
    (tmp_path / "prometheus.yml").write_text(config.replace("rewardserve:8000", server.url.removeprefix("http://")))
    panels = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
    waiting = {target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]}
    alerts = yaml.safe_load((DOCKER / "alerts.yml").read_text())["groups"][0]["rules"]
    waiting |= {re.sub(r"(==|>) [\d.]+$", "", alert["expr"]) for alert in alerts}  # What each one compares.
    waiting = {query for query in waiting if "recorded_total" not in query}  # The recorder's tests count those.
    address, calls = f"127.0.0.1:{free_port()}", iter(range(10**6))

    def all_have_data():
        server.scores(model="lenient", prompt=str(next(calls)), completions=["a", "bc", "~" * 99])
        server.scores(model="short", prompt="?", completions=["~" * 99] * 20, truncate="completion")
        server.scores(model="routed", prompt="?", completion="a")
        server.refusal(404, model="other", prompt="?", completion="a")
        with suppress(httpx.ConnectError, ValueError):
            for query in list(waiting):
                result = queries.get(f"http://{address}/api/v1/query", params={"query": query}).json()["data"]["result"]
                if any(math.isfinite(float(series["value"][1])) for series in result):
                    waiting.remove(query)
        return not waiting

    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with (
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus,
        httpx.Client(trust_env=False) as queries,
    ):
        try:
            eventually(all_have_data, 60)
        finally:
            prometheus.kill()
            print("without data:", waiting)


def test_the_dashboards_mean_is_right_for_negative_scores(tmp_path):
    """Their sum falls, which `rate` would take for a restart."""
    panels = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
    [mean] = (target["expr"] for panel in panels for target in panel["targets"] if "serve_score_sum" in target["expr"])
    values = {"sum": "-400-20x10", "count": "200+10x10"}
    series = [{"series": f'rewardserve_score_{name}{{model="m"}}', "values": each} for name, each in values.items()]
    check = {"expr": mean.replace("$__rate_interval", "5m"), "eval_time": "10m"}
    check["exp_samples"] = [{"labels": '{model="m"}', "value": -2}]
    tests = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]}
    (tmp_path / "test.yml").write_text(yaml.dump(tests))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def alerts_after_an_hour(folder, score, rule, length, correlation=0.0, swap=False):
    """Each minute has 100 rollouts. `score`, `rule` and `length` give how far their means have moved by then."""

    def series(name, labels, values):
        return {"series": f'rewardserve_{name}{{instance="a",{labels}}}', "values": " ".join(map(str, values))}

    def sums(start, gain):
        return list(accumulate(100 * (start + gain(minute)) for minute in range(61)))

    counts, inputs = [100 * minute for minute in range(1, 62)], []
    for model, kind, gain in (("rm", "bt", score), ("correct", "math", rule)):
        own, swapped = f'model="{model}"', 30 if swap and model == "rm" else 61
        inputs += [
            series("score_sum", own, sums(-2, gain)),
            series("score_count", own, counts),
            series("score_spread", f'{own},among="all"', [1] * 61),
            series("reward_info", f'{own},kind="{kind}",fingerprint="old"', [1] * swapped + ["stale"]),
            series("reward_info", f'{own},kind="{kind}",fingerprint="new"', ["_"] * swapped + [1] * (61 - swapped)),
        ]
    inputs += [
        series("completion_characters_sum", 'model="rm"', sums(200, length)),
        series("completion_characters_count", 'model="rm"', counts),
        series("length_correlation", 'model="rm",among="prompt"', [correlation] * 61),
    ]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "60m", "exp_samples": []}
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}]
    (folder / "test.yml").write_text(yaml.dump({"rule_files": [str(DOCKER / "alerts.yml")], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", folder / "test.yml"], capture_output=True, text=True)
    fired = re.findall(r'alertname="(\w+)"} 1', done.stderr)  # promtool names those that it did not expect.
    assert fired or done.returncode == 0, done.stderr
    return fired


def flat(minute):
    return 0


def rising(minute):
    return minute / 30


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"correlation": 0.9}, []),
        ({"score": rising}, ["RewardRisesWhileRulesStayFlat"]),
        ({"score": rising, "rule": lambda minute: -minute / 99}, ["RewardRisesWhileRulesStayFlat"]),
        ({"score": rising, "rule": rising}, []),
        ({"score": lambda minute: 5 * (minute >= 30), "swap": True}, []),
        ({"length": lambda minute: 3 * minute, "correlation": 0.6}, ["RewardFavoursLength"]),
        ({"length": lambda minute: 3 * minute, "correlation": 0.1}, []),
    ],
)
def test_the_alerts_tell_hacking_from_learning_and_from_a_swap(tmp_path, run, expected):
    assert alerts_after_an_hour(tmp_path, **{"score": flat, "rule": flat, "length": flat} | run) == expected
