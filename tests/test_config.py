"""Flags, variables and the config file."""

import os
import subprocess
import sys

import pytest

from rewardserve.config import load_config
from rewardserve.errors import SetupError
from rewardserve.processes.serve import load_here
from rewardserve.rewards.loading import read_settings
from tests.support.servers import serve_command


def test_which_setting_wins(tmp_path, monkeypatch):
    (file := tmp_path / "rewards.toml").write_text(
        '\ufeff[server]\nport = 1\nhost = "::1"\nbatch_tokens = 7\n'
        '[rewards.a]\ntype = "model"\npath = "x"\naggregate = "min"'
    )
    monkeypatch.setenv("REWARDSERVE_PORT", "2")
    monkeypatch.setenv("REWARDSERVE_BATCH_TOKENS", "8")
    monkeypatch.setenv("REWARDSERVE_DETAILS", "false")
    config = load_config(file, ["b=y"], {"port": "3", "aggregate": "mean", "classes": "correct,wrong"})
    assert (config.server.host, config.server.batch_tokens, config.server.port) == ("::1", 8, 3)
    a, b = read_settings(config).values()
    assert (a.aggregate, a.details, b.aggregate, b.classes) == ("min", False, "mean", ("correct", "wrong"))


def test_names(tmp_path):
    (sweep := tmp_path / "lr=1e-5").mkdir()
    config = load_config(None, ["maker/model", f"{sweep}/", f"mine={sweep}", "demo"], {})
    assert list(config.rewards) == ["maker/model", "lr=1e-5", "mine", "demo-bt", "demo-orm", "demo-prm"]
    assert [name for name, each in read_settings(config).items() if each.default] == ["demo-bt"]


@pytest.mark.parametrize(
    ("text", "models", "words"),
    [
        ("", [], "nothing to serve"),
        ("[rewards.a]\npath = 'x'", ["a=y"], "two rewards are named 'a'"),
        ("[rewards.a]\npath = 'x'\nagregate = 'min'", [], "rewards.a.agregate: unknown field"),
        ("[rewards.a]\npath = 'x'\nfailure_score = nan", [], "rewards.a.failure_score"),
        ("[rewards.a]\npath = 'x'\ndefault = true\n[rewards.b]\npath = 'x'\ndefault = true", [], "only one reward"),
        ("[rewards.a\n", [], "line 1"),
        ("[rewards.a]\ntype = 'maths'", [], "rewards.a.type: there is no 'maths'"),
        ("[rewards.a]\ntype = 'format'\npattern = '('", [], "rewards.a.pattern"),
        ("[rewards.a]\ntype = 'format'\nclip = [5, -5]", [], "rewards.a.clip"),
        ("[rewards.a]\ntype = 'sum'\nweights = {b = 1}", [], "rewards.a: there is no reward 'b'"),
        ("[rewards.a]\ntype = 'sum'\nweights = {a = 1}", [], "parts of each other: a -> a"),
        ("[rewards.a]\ntype = 'route'\nby = 'x'\nroutes = {'' = 'b'}", [], "rewards.a.routes: .*may not be empty"),
        ("[rewards.a]\ntype = 'rubric'", [], "rewards.a: give one of url or path"),
        ("[rewards.a]\ntype = 'pairwise'\npath = 'x'\ntemplate = '{a}'", [], "template lacks {b}"),
        ("[rewards.a]\ntype = 'python'\nfunction = 'math:nothing'", [], "rewards.a: function: cannot use"),
        ("[rewards.a]\ntype = 'tests'\npython = '/nowhere'", [], "rewards.a: .*(sandbox|bubblewrap)"),
    ],
)
def test_a_wrong_config_names_its_cause(tmp_path, text, models, words):
    (tmp_path / "rewards.toml").write_text(text)
    with pytest.raises(SetupError, match=words):
        load_here(load_config(tmp_path / "rewards.toml", models, {}))


def test_the_command_serves_several_models_with_their_defaults(folders):
    env = os.environ | {"REWARDSERVE_TRUNCATE": "prompt"}
    with serve_command(folders["bt"], "--max-length", 30, f"steps={folders['prm']}", env=env) as (server, _):
        assert {name: model["kind"] for name, model in server.models().items()} == {"bt": "bt", "steps": "prm"}
        assert server.ask(model="steps", prompt="~" * 99, completion="a")["details"][0]["truncated"]
        command = [sys.executable, "-m", "rewardserve", "serve", folders["bt"], "--port", str(server.base_url.port)]
        second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1 and "cannot listen on 127.0.0.1" in second.stderr


def test_help_does_not_load_torch():
    check = "import sys, rewardserve.cli, rewardtrain.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
