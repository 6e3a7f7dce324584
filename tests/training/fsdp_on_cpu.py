"""`rewardtrain`, with accelerate made to use FSDP on CPUs, which torch supports and accelerate does not offer."""

import atexit
import os

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType

from rewardtrain.cli import main


class LateThread:
    """Does each time what a thread of gloo's does now and then as Python shuts down."""

    def __del__(self, abort=os.abort):
        abort()


if __name__ == "__main__":
    late_thread = LateThread()
    atexit.register(print, "exit handlers ran")
    set_up = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        set_up(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp
    main()
