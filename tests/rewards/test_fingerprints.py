"""A fingerprint changes whenever the scores could, and a reload is the only way for either to change."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from pytest import approx

from rewardserve.client import ServerError
from rewardserve.config import load_config
from rewardserve.processes.private import private_server
from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.spoiling import change_weights

RULE = """
import os
from helpers import first
def score(completion):
    if completion == "exit": os._exit(0)
    from helpers.late import SECOND
    return first.FIRST + SECOND + %d
"""


@contextmanager
def serving_file(file, **flags):
    with private_server(load_config(file, [], {"device": "cpu"} | flags)) as client:
        yield client


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_all_that_makes_a_score_is_in_the_fingerprint(folders, tmp_path):
    def copy(name):
        return Path(shutil.copytree(folders["bt"], tmp_path / name))

    (copy("template") / "chat_template.jinja").write_text(tiny.TRIMMING)
    edit_json(copy("config") / "config.json", rms_norm_eps=0.1)
    edit_json(copy("tokenizer") / "tokenizer.json", normalizer={"type": "Lowercase"})
    settings = [{}, {"mean": 1}, {"std": 2}, {"clip": [0, 1]}, {"rendering": "plain"}, {"system": "Be brief."}]
    settings += [{"truncate": "prompt"}, {"failure_score": -9}, {"max_length": 99}]
    tables = [{"path": folders["bt"]} | each for each in settings] + [
        {"path": str(path)} for path in tmp_path.iterdir()
    ]
    rewards = {str(number): table for number, table in enumerate(tables)}
    same = {"moved": {"path": str(copy("moved")), "default": True, "details": False}}
    rules = {"one": {"type": "exact", "workers": 1}, "two": {"type": "exact", "workers": 2}}
    with serving(rewards | same | rules) as server, serving(folders["bt"], dtype="bfloat16") as rounded:
        found = {name: model["fingerprint"] for name, model in (server.models() | rounded.models()).items()}
    assert len({found[name] for name in [*rewards, "only"]}) == len(rewards) + 1
    assert found["moved"] == found["0"] and found["one"] == found["two"]


@pytest.mark.parametrize("fronts", [0, 1])
def test_an_edited_rule_runs_only_after_a_reload(tmp_path, fronts):
    (helpers := tmp_path / "helpers").mkdir()
    files = {tmp_path / "rule.py": RULE, helpers / "first.py": "FIRST = %d0", helpers / "late.py": "SECOND = %d00"}
    for file, source in files.items():
        file.write_text(source % 1)
    (config := tmp_path / "rewards.toml").write_text(
        f"rewards.own = {{ type = 'python', function = '{tmp_path}/rule.py:score', workers = 2 }}\n"
        "rewards.total = { type = 'sum', weights = { own = 1 }, default = true }"
    )
    with serving_file(config, fronts=fronts) as client:
        before, fingerprints = 111, set()
        for (file, source), after in zip(files.items(), [112, 122, 222], strict=True):
            file.write_text(source % 2)
            # The first ends its worker, so that new ones start after the edit.
            result = client.score("?", ["exit", *"abcd"], on_error="null")
            assert result.scores == [None, *[before] * 4]
            assert list(client.reload("own")) == ["own", "total"]
            assert client.score("?", "a").scores == [before := after]
            fingerprints |= {result.fingerprint, client.models()["total"]["fingerprint"]}
        assert len(fingerprints) == 4
        (tmp_path / "rule.py").write_text("def score(")
        with pytest.raises(ServerError, match="SyntaxError"):
            client.reload("total")
        assert client.score("?", "a").scores == [222]


def test_a_reload_reads_the_table_again_and_refuses_a_stale_scale(tmp_path):
    raw = Plain(path := tiny.save(tmp_path / "model")).score("?", "a")
    config = tmp_path / "rewards.toml"

    def configure(table):
        config.write_text(f"[rewards.rm]\npath = '{path}'\nclip = [-5, 5]\n{table}")

    configure("mean = 1")
    with serving_file(config) as client:
        configure("mean = -1\nstd = 2")
        client.reload("rm")
        assert client.score("?", "a").scores == approx([(raw + 1) / 2], abs=1e-4)
        change_weights(Path(path), lambda weights: weights["score.weight"].mul_(1.1))
        client.reload("rm")
        change_weights(Path(path), lambda weights: weights["score.weight"].mul_(100 / 1.1))
        for table, words in [("mean = -1\nstd = 2", "is stale"), ("men = 0", "men: unknown field")]:
            configure(table)
            with pytest.raises(ServerError, match=words):
                client.reload("rm")
        assert client.score("?", "a").scores == approx([(1.1 * raw + 1) / 2], abs=1e-4)
        configure("std = 100")
        client.reload("rm")
        assert client.score("?", "a").scores == approx([raw], abs=1e-4)
