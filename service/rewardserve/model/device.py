"""What `--device` and `--dtype` stand for on this machine."""

import logging
import os
from pathlib import Path

import torch

from rewardserve.errors import SetupError

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
# Schedulers write these for a job that has no GPU.
_NO_DEVICES = ("", "-1", "NoDevFiles")


def choose_device(name: str) -> torch.device:
    if name == "auto" and not finds_gpu(way_out="--device cpu"):
        log.info("there is no GPU here, so models run on the CPU")
        return torch.device("cpu")
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpu = "cuda:0" if name in ("auto", "spread", "cuda") else name
    if gpu.startswith("cuda") and not gpus:
        raise SetupError(f"there is no device {name!r} here: {_why_no_gpu()}")
    if gpu not in gpus:
        raise SetupError(f"there is no device {name!r} here; choose from {', '.join(['auto', 'cpu', 'spread', *gpus])}")
    torch.cuda.set_device(gpu)  # For this thread's streams and graphs.
    return torch.device(gpu)


def finds_gpu(way_out: str) -> bool:
    """Refuses where a GPU was meant and torch cannot use one. On the CPU, a run would only seem to hang.

    `way_out` is the flag that asks for the CPU.
    """
    if torch.cuda.is_available():
        return True
    sign = _sign_of_gpu()
    if sign:
        raise SetupError(f"{sign}, but {_why_no_gpu()}. To run on the CPU, give {way_out}")
    return False


def _sign_of_gpu() -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in _NO_DEVICES:
        return None
    if visible:
        return f"CUDA_VISIBLE_DEVICES is {visible}"
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return "this machine has an NVIDIA GPU"
    if os.environ.get("REWARDSERVE_IN_IMAGE") and torch.version.cuda:
        return "this image was built for a GPU"
    return None


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA"
    return (
        f"torch finds no GPU that it can use. It needs a driver for CUDA {torch.version.cuda}, "
        "as nvidia-smi shows, and a container needs --gpus"
    )


def devices_of(name: str, chosen: torch.device) -> list[torch.device]:
    """All that a model may lie on."""
    if name == "spread" and chosen.type == "cuda":
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [chosen]


def has_fast_kernels(device: torch.device) -> bool:
    """Ampere was the first with bfloat16 units. torch's is_bf16_supported also counts emulation."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """For transformers' own layers."""
    if name == "auto":
        return torch.bfloat16 if has_fast_kernels(device) else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
