"""`serve --record`."""

import json
import threading
from datetime import UTC, datetime

import duckdb
import pandas
import pytest

from rewardserve.api.monitoring import recorder
from rewardserve.config import ServerOptions
from rewardserve.errors import SetupError
from tests.support.real_templates import WEATHER, call, result, turn
from tests.support.servers import eventually, metric, serve_command, serving

LONG = {"long": {"type": "length", "limit": 1}}
CONFIG = "[rewards.long]\ntype = 'length'\nlimit = 1"


def rows_in(folder):
    return [json.loads(line) for file in sorted(folder.glob("rollouts-2*")) for line in file.read_bytes().splitlines()]


def test_pandas_and_duckdb_read_what_every_route_scored(tmp_path, folders):
    rewards = LONG | {
        "rm": {"path": folders["bt"], "max_length": 200},
        "total": {"type": "sum", "weights": {"long": 1, "rm": 2}, "failure_score": -9, "default": True},
    }
    began, used_tools = datetime.now(UTC), [turn("assistant", tool_calls=[call("Oslo")]), result("Rain")]
    with serving(rewards, record=tmp_path) as server:
        reply = server.ask(prompt="é?", completions=["一二三", "~" * 500, "\N{ESCAPE}"], metadata={"step": 2**70})
        server.ask("/slime", prompt="?", response="four", label=4)
        server.ask("/classify", model="rm", input="rendered")
        server.scores(
            model="long", prompt=[turn("user", "?")], completions=[used_tools, {"steps": ["a"]}], tools=[WEATHER]
        )
        body = json.dumps({"prompt": "?", "completion": "a\ud800"})
        assert server.post("/score", content=body, headers={"content-type": "application/json"}).status_code == 200
        server.refusal(404, model="other", prompt="?", completion="a")
    first, failed, _, slime, rendered, tools, steps, invalid = rows_in(tmp_path)
    assert began < datetime.fromisoformat(first.pop("time")) < datetime.now(UTC)
    assert {name: value for name, value in first.items() if value is not None} == {
        "model": "total",
        "fingerprint": reply["fingerprint"],
        "score": reply["scores"][0],
        "outcome": "scored",
        "parts": reply["details"][0]["parts"],
        "length": 3,
        "prompt": "é?",
        "completion": "一二三",
        "metadata": {"step": str(2**70)},
    }
    assert (failed["score"], failed["outcome"], slime["reference"]) == (-9, "too_long", 4)
    assert (rendered["rendered"], rendered["length"], invalid["completion"]) == ("rendered", None, "a?")
    assert tools["completion"][0]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
    assert steps["completion"] == {"steps": ["a"]} and steps["tools"] == [WEATHER]
    query = f"SELECT count(*), sum(parts.long), min(year(time)) FROM '{tmp_path}/*.jsonl' WHERE model = 'total'"
    assert duckdb.sql(query).fetchall() == [(5, -5, began.year)]
    assert len(duckdb.sql(f"SELECT * FROM '{tmp_path}/*.jsonl'").fetchall()) == 8
    table = pandas.concat(pandas.read_json(file, lines=True) for file in tmp_path.iterdir())
    assert table["length"].tolist()[:4] == [3, 500, 1, 4]


def test_the_oldest_go_and_nothing_else(tmp_path):
    (tmp_path / "rollouts-mine.jsonl").write_text("kept")
    with serving(LONG, record=tmp_path, record_mb=1) as server:
        for n in range(30):
            server.scores(prompt="?", completions=[f"{n} {'~' * 5000}"] * 20)
        eventually(lambda: metric(server, "recorded_total", outcome="written") == 600)
    kept = sorted(int(row["completion"].split()[0]) for row in rows_in(tmp_path))
    assert 0.9 * 2**20 < sum(file.stat().st_size for file in tmp_path.glob("rollouts-2*")) <= 2**20
    assert kept[0] >= 19 and kept[-20:] == [29] * 20 and (tmp_path / "rollouts-mine.jsonl").read_text() == "kept"


def test_a_disk_that_hangs_holds_up_no_request(tmp_path, monkeypatch):
    released, append = threading.Event(), recorder._Files.append
    monkeypatch.setattr(recorder._Files, "append", lambda *given: released.wait() and append(*given))
    monkeypatch.setattr(recorder, "_MOST_WAITING_BYTES", 50_000)
    with serving(LONG, record=tmp_path) as server:
        assert [server.scores(prompt="?", completion="~" * 1001) for _ in range(100)] == [[-1000]] * 100
        dropped = metric(server, "recorded_total", outcome="dropped")
        released.set()
    assert 0 < dropped == 100 - len(rows_in(tmp_path)) < 100


def test_a_full_disk_loses_no_score_and_spoils_no_file(tmp_path):
    """A real one of 200 kB, which has the temporary folder too."""
    (disk := tmp_path / "disk").mkdir()
    (config := tmp_path / "rewards.toml").write_text(CONFIG)
    small = ["bwrap", "--dev-bind", "/", "/", "--size", "200000", "--tmpfs", disk, "--setenv", "TMPDIR", disk]
    copying = ["--die-with-parent", "sh", "-c", f'"$@" & read line; kill $!; wait; cp {disk}/*.jsonl {tmp_path}', "sh"]
    with serve_command("--config", config, "--record", disk, "--fronts", 1, within=small + copying) as (
        server,
        process,
    ):
        for n in range(120):
            assert server.scores(prompt=str(n), completion="~" * (3000 + n)) == [-2999 - n]
            if n % 40 == 39:
                eventually(lambda sent=n + 1: metric(server, "recorded_total") == sent)
        written = metric(server, "recorded_total", outcome="written")
        log = process.communicate("\n")[1]
    assert 0 < written == len(rows_in(tmp_path)) < 120 and "No space left" in log


def test_each_front_has_written_all_by_the_end(tmp_path):
    (config := tmp_path / "rewards.toml").write_text(CONFIG)
    with serve_command("--config", config, "--record", tmp_path / "new", "--fronts", 2) as (server, process):
        for n in range(10):
            server.post("/score", json={"prompt": "?", "completion": "~" * (n + 1)}, headers={"connection": "close"})
        spread = pytest.approx(2.5**0.5 * 2)  # Each front has had every second one of 0 to -9.
        eventually(lambda: metric(server, "score_spread", among="prompt") == spread)
        assert metric(server, "length_correlation", among="all") == pytest.approx(-1)
        assert (metric(server, "score_sum"), metric(server, "score_bucket", le="-5.0")) == (-45, 5)
        assert server.ask("/rerank", prompt="?", completions=["4", "4.0"], vote=True)["votes"][0]["indices"] == [0, 1]
        process.terminate()
        process.wait()
    assert len(rows_in(tmp_path / "new")) == 12 and len(list((tmp_path / "new").iterdir())) == 2
    assert (tmp_path / "new").stat().st_mode & 0o077 == 0


def test_a_folder_that_cannot_be_made_is_refused_at_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"cannot record in .*file/inside: Not a directory"):
        recorder.check_folder(ServerOptions(record=tmp_path / "file/inside"))
