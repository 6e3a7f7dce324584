"""The stress checks, and the GPU's benchmark on a CPU."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.servers import serving

# Ray opens many ports of its own, so it gets a network with only loopback in it.
ISOLATED = ["bwrap", "--dev-bind", "/", "/", "--proc", "/proc", "--unshare-net", "--unshare-pid", "--die-with-parent"]


@pytest.fixture
def run(monkeypatch, capsys):
    """As `python -m`, but here, where torch and transformers are already imported."""

    def run(command):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", command.split())
        runpy.run_module(sys.argv[0], run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_burst(run):
    assert run("benchmarks.stress burst --connections 2048").count("all right") == 2


def test_a_soak(run):
    assert "none wrong" in run("benchmarks.stress soak --seconds 2")


def test_a_cluster():
    command = [*ISOLATED, sys.executable, "-m", "benchmarks.stress", "cluster", "--fronts", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_gpus_benchmark_gives_its_whole_table(run):
    """Our own server stands in for vLLM, whose protocol it speaks."""
    command = "benchmarks.gpu --device cpu --tiny --scale 0.005"
    paths = [ROOT / line.split()[2] for line in run(f"{command} --write").splitlines()]
    with serving(paths[0]) as sequences, serving(paths[1]) as steps:
        peers = f"small={sequences.url} large={sequences.url} steps={steps.url}"
        printed = run(f"{command} --vllm {peers} -- --fronts 0 --dtype float16")
    rows = dict(re.findall(r"^\| (.*) \| (.*) \|$", printed, re.MULTILINE))
    assert len(rows) == 8 and not re.search(r"\bnan\b", printed)
    assert float(rows["0.6B, 6 workloads, × vLLM"]) > 0 < float(rows["8B, 4 workloads, × vLLM"])
    ours, half = map(float, re.findall(r"([\d.]+)%", rows["Error, of a group's spread"]))
    assert ours < half / 3
