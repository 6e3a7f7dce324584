"""Compiles each kernel for a card that need not be here, just as real models' shapes launch it."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rewardserve.backends.attention import Layer
from rewardserve.backends.cuda.attention import choose_tiling
from rewardserve.backends.cuda.heads import in_fixed_order
from rewardserve.backends.cuda.kernels import TritonKernels
from rewardserve.backends.fused import Norm, Rotary
from rewardserve.backends.store import Store

# The most that one block may have, from the table of compute capabilities in NVIDIA's programming guide.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# hidden size, MLP size, heads, key heads, a head's width, window, cap, the type
SHAPES = {
    "Qwen3-0.6B": (1024, 3072, 16, 8, 128, None, None, torch.float16),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128, None, None, torch.bfloat16),
    "Gemma-2-9B": (3584, 14336, 16, 8, 256, 4096, 50.0, torch.float16),
    "odd widths": (8192, 1000, 9, 3, 96, 512, None, torch.float32),
}


def launch_all(shared_memory, hidden, inner, heads, key_heads, width, window, cap, dtype):
    tiling = choose_tiling(heads, key_heads, width, dtype.itemsize, shared_memory)
    store = Store({0: tuple(torch.empty(2, 100, key_heads, width, dtype=dtype))}, 100, dtype, [torch.device("cpu")])
    kernels = TritonKernels(torch.zeros(1000, dtype=torch.int32), 64, store, tiling)
    residual, norm = torch.empty(64, hidden), Norm(torch.empty(hidden), 1e-6)
    kernels.add_norm(residual, None, None, None if cap else norm, dtype)
    if cap:
        kernels.norm_in_place(residual.to(dtype)[:, :1024], norm)
    kernels.add_norm(residual, residual.to(dtype), norm if cap else None, norm, dtype)
    head_norm, query_gains = (None, torch.empty(100)) if window else (Norm(torch.empty(2, width), 1e-6), None)
    rotary = Rotary(heads, key_heads, torch.empty(100, width), head_norm, query_gains)
    kernels.attend(Layer(0, 0.1, window, cap), rotary, torch.empty(64, (heads + 2 * key_heads) * width, dtype=dtype))
    kernels.gate(torch.empty(64, 2 * inner, dtype=dtype), "gelu_tanh" if cap else "silu")
    in_fixed_order(torch.nn.Linear(hidden, 1024 if cap else 1))(residual)


def compile_for(capability, on_compiled):
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(card)
    run = triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        on_compiled(run(self, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    with torch.no_grad():
        for shape in SHAPES.values():
            launch_all(SHARED_MEMORY[capability], *shape)


if __name__ == "__main__":

    def check(kernel):
        print(kernel.name, kernel.metadata.shared)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY[int(sys.argv[1])]

    compile_for(int(sys.argv[1]), check)
