"""What was meant for a GPU does not run on the CPU in its place."""

import pytest
import torch

from rewardserve.errors import SetupError
from rewardserve.model import device
from rewardserve.processes.serve import load_here
from tests.support.servers import configure
from tests.support.training import train

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name in ("CUDA_VISIBLE_DEVICES", "REWARDSERVE_IN_IMAGE"):
        monkeypatch.delenv(name, raising=False)


def test_a_machine_with_no_gpu_uses_its_cpu(tmp_path):
    (tmp_path / "nvidiactl").touch()
    assert device.choose_device("auto").type == "cpu"


@pytest.mark.parametrize("name", ["cuda", "cuda:1", "spread"])
def test_a_gpu_that_is_asked_for_must_be_there(name):
    with pytest.raises(SetupError, match=r"needs a driver for CUDA 13\.0"):
        device.choose_device(name)


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "REWARDSERVE_IN_IMAGE"])
def test_a_variable_can_show_that_a_gpu_was_meant(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(SetupError, match="give --device cpu"):
        device.choose_device("auto")
    assert device.choose_device("cpu").type == "cpu"


def test_the_image_for_cpus_starts(monkeypatch):
    monkeypatch.setenv("REWARDSERVE_IN_IMAGE", "1")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert device.choose_device("auto").type == "cpu"


def test_a_card_that_torch_cannot_use_stops_a_server_and_a_run(tmp_path, folders, monkeypatch):
    (tmp_path / "nvidia0").touch()
    with pytest.raises(SetupError, match=r"has an NVIDIA GPU, but torch finds no GPU.* give --device cpu"):
        load_here(configure(folders["bt"], device="auto"))
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SetupError, match=r"built without CUDA.* give --cpu"):
        train(tmp_path, "bt", folders["base"], cpu=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device("auto").type == "cpu"
