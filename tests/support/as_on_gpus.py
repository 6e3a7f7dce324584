"""`rewardtrain` under torchrun on CPUs, on the path that it takes on GPUs, with a stand-in for the kernel.

accelerate is made to use FSDP, which torch supports on CPUs and accelerate does not offer.
"""

import atexit
import os
import sys

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType

from rewardserve.backends.cuda import varlen
from rewardtrain import backend_choice
from rewardtrain.cli import main
from rewardtrain.objective import Objective
from tests.support.flash import stand_in


class LateThread:
    """Does each time what a thread of gloo's does now and then as Python shuts down."""

    def __del__(self, abort=os.abort):
        abort()


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def use_fsdp():
    set_up = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        set_up(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def cramped(forward):
    """A pass of several examples fails late in its backward, when most of its gradient has been added."""

    def run(objective, examples):
        def trap(_, __, embedded):
            if len(examples) > 1 and embedded.requires_grad:
                embedded.register_hook(run_out_of_memory)

        with objective.backbone.body.get_input_embeddings().register_forward_hook(trap):
            return forward(objective, examples)

    return run


if __name__ == "__main__":
    late_thread = LateThread()
    atexit.register(print, "exit handlers ran")
    varlen.has_flash_kernel, varlen.flash_kernel = lambda *_, **__: True, lambda: stand_in
    # Compiling is slow, so it is left to a test in one process unless this is set, as to inductor.
    backend_choice.COMPILER = os.environ.get("COMPILER")
    if "--fsdp" in sys.argv:
        use_fsdp()
    elif os.environ["RANK"] == "1":
        Objective.forward = cramped(Objective.forward)
    main()
