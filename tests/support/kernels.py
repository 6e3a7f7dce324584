"""Where the GPU's kernels run in tests: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from rewardserve.backends.cuda import graphs
from tests.support.servers import serving

ON_GPU = torch.cuda.is_available()
# By name, since importing it here would import Triton too early.
_SAME_BITS = "rewardserve.backends.check.ParityCheck.same_bits"
_GRAPHED = "rewardserve.backends.choice._Attempt._graphed"
_INTERPRET = {} if ON_GPU else {"TRITON_INTERPRET": "1"}


def import_kernels():
    """Triton reads the variable as each kernel is defined, its own among them. So this must come first."""
    with mock.patch.dict(os.environ, _INTERPRET):
        import triton.language as tl
        from triton.runtime import interpreter
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        from rewardserve.backends.cuda import attention, forward, heads, kernels  # noqa: F401
    if ON_GPU:
        return

    # The interpreter keeps bfloat16 as integers: it would multiply those, and it cuts where a GPU rounds.
    cast = InterpreterBuilder.cast_impl

    def widened(x):
        is_bits = x.dtype.scalar == tl.bfloat16
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_bits else x

    def rounding_cast(self, x, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widened(x), to)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    # A CPU's products round a row by its place in the batch, unlike a GPU's. Sums in float64 hide their order.
    def dot(self, a, b, start, *_):
        product = widened(a).data.astype(np.float64) @ widened(b).data.astype(np.float64)
        return TensorHandle(product.astype(np.float32) + start.data, tl.float32)

    InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl = dot, rounding_cast
    _spare_the_interpreter(interpreter)
    # float32's small tiles would take four times as long here. The test of attention alone uses them.
    forward.choose_tiling = lambda *shape: attention.choose_tiling(*shape[:3], 2, shape[4])
    kernels.functional = SimpleNamespace(linear=lambda x, weight: (x.double() @ weight.double().T).to(x.dtype))


def _spare_the_interpreter(interpreter):
    """Over a third of its time goes to work that has no effect."""
    # It finds out whether each sum overflows, and then drops the answer, since it is not debugging.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    # It patches the language again whenever one kernel function calls another.
    patch_once = cache(interpreter._patch_lang)

    def call(self, *arguments, **options):
        patch_once(self.fn)
        return self.rewrite()(*arguments, **options)

    interpreter.InterpretedFunction.__call__ = call


def rerun(forward):
    """Like a graph, it reads the same input tensors each time, and writes to the same output."""
    output = forward()
    return forward if output is None else lambda: output.copy_(forward())


@contextmanager
def serving_kernels(rewards, capture=rerun, all_checks=ON_GPU, **options):
    """In the interpreter, the checks of the bits and of graphs that only rerun are most of a start."""
    real_graphs = ON_GPU and capture is rerun
    trusts_graphs = capture is rerun and not all_checks
    options = {"device": "cuda" if ON_GPU else "cpu", "batch_tokens": 128, "cache_mb": 8} | options
    with (
        mock.patch.dict(os.environ, _INTERPRET),
        mock.patch.object(graphs, "graph_capture", graphs.graph_capture if real_graphs else lambda: capture),
        nullcontext() if all_checks else mock.patch(_SAME_BITS, return_value=False),
        mock.patch(_GRAPHED, lambda _, eager, record: record()) if trusts_graphs else nullcontext(),
        serving(rewards, **options) as server,
    ):
        yield server
