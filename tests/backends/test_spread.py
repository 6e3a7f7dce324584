"""A model whose layers are divided among devices keeps its path, its cache and its scores."""

import pytest
import torch
from pytest import approx
from triton.runtime.interpreter import InterpretedFunction

from rewardserve.backends import budgets, weights
from rewardserve.backends.cpu import onednn
from rewardserve.backends.cuda import varlen
from rewardserve.config import EngineOptions
from rewardserve.engine import host
from tests.support import tiny
from tests.support.devices import Devices, divide
from tests.support.flash import stand_in
from tests.support.kernels import ON_GPU, serving_kernels
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.texts import COMPLETIONS, PROMPT

pytestmark = [pytest.mark.skipif(ON_GPU, reason="divides a CPU"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(autouse=True)
def cpu_for_a_gpu(monkeypatch):
    monkeypatch.setattr(host, "choose_device", lambda _: torch.device("cpu"))


@pytest.fixture
def devices(monkeypatch):
    devices, load = Devices(), weights.load_model
    monkeypatch.setattr(host, "model_thread", devices.thread)
    monkeypatch.setattr(weights, "load_model", lambda *arguments, device_map: divide(load(*arguments)))
    monkeypatch.setattr(onednn, "AVAILABLE", False)  # Its packed weights have no memory to name.
    return devices


def check(server, path, caplog, **shown):
    assert server.models()["only"].items() >= {"path": "packed", "device": "spread", **shown}.items()
    assert "is not used" not in caplog.text and len(server.engine.runner.backend.forward.store.devices) > 1
    plain = Plain(path)
    for completions in (COMPLETIONS[:2], COMPLETIONS[2:]):
        reply = server.ask(prompt=PROMPT, completions=completions)
        assert reply["scores"] == approx([plain.score(PROMPT, each) for each in completions], abs=1e-4)
    assert reply["usage"]["computed_tokens"] < 20


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gemma4_text", "qwen3_next"])
def test_on_blocks(tmp_path, devices, caplog, architecture):
    with serving(path := tiny.save(tmp_path, architecture), device="spread") as server:
        check(server, path, caplog, fused=architecture in tiny.FUSED)


def test_on_flash_attention(tmp_path, devices, caplog, monkeypatch):
    monkeypatch.setattr(varlen, "has_flash_kernel", lambda _: True)
    monkeypatch.setattr(
        varlen, "flash_kernel", lambda: lambda q, *others, **options: _flash(devices, q, *others, **options)
    )
    with serving(path := tiny.save(tmp_path, "gpt_oss"), device="spread") as server:
        check(server, path, caplog, attention="varlen")


def _flash(devices, *inputs, **options):
    with devices.home_of(inputs):
        return stand_in(*inputs, **options)


def test_on_the_triton_kernels(tmp_path, devices, caplog, monkeypatch):
    launch = InterpretedFunction.run

    def on_one_device(kernel, *arguments, **options):
        devices.home_of(arguments)
        with torch._C.DisableTorchFunction():
            return launch(kernel, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", on_one_device)
    with serving_kernels(path := tiny.save(tmp_path, "ministral3"), device="spread") as server:
        check(server, path, caplog, attention="triton", fused=True)


def test_these_devices_cannot_be_mixed():
    with Devices(), pytest.raises(AssertionError, match="expected one device"):
        torch.ones(2).to("cpu:1") + torch.ones(2, device="cpu:2")


def test_a_model_that_spills_to_disk_runs_as_transformers_placed_it(tmp_path, monkeypatch, caplog):
    load, places = (
        weights.load_model,
        dict.fromkeys(["embed_tokens", "layers.0", "layers.2", "norm", "rotary_emb"], "cpu"),
    )
    spilled = {f"model.{name}": place for name, place in (places | {"layers.1": "disk"}).items()} | {"score": "cpu"}
    monkeypatch.setattr(weights, "load_model", lambda *arguments, device_map: load(*arguments, device_map=spilled))
    with serving(path := tiny.save(tmp_path), device="spread") as server:
        assert server.models()["only"]["path"] == "padded" and "does not fit" in caplog.text
        assert server.scores(prompt="?", completion="a") == approx([Plain(path).score("?", "a")], abs=1e-4)


def test_the_cache_of_a_70b_fits_on_the_fuller_of_two_cards(monkeypatch):
    free = {"cpu:0": 12_000 * budgets.MIB, "cpu:1": 8_000 * budgets.MIB}
    monkeypatch.setattr(budgets, "_free_memory", lambda device: free[str(device)])
    activations, slot = (16 * 8192 + 4 * 28_672) * 2, 41 * 4096
    needs = budgets.Footprint(132_000 * budgets.MIB, 2 * activations, 2 * 4096, 2 * slot)
    memory = budgets.share_memory(EngineOptions(), list(map(torch.device, free)), [needs])
    plan = budgets.plan_budgets(EngineOptions(), "cuda", needs, memory, 131_072)
    assert plan.slots > 16_384
    assert plan.slots * slot + plan.batch_tokens * activations + plan.context_tokens * 4096 < free["cpu:1"]
