"""How a command's process starts and ends."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rewardserve.errors import RewardserveError

_SIGNAL_STATUS_BASE = 128
"""A shell reports a process that a signal has ended as this plus the signal's number."""


@contextmanager
def command(program: str) -> Iterator[None]:
    """Sets up a command's process. An error that names its cause ends it with no traceback."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("rewardserve", "rewardtrain"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Texts are encoded one at a time on our own threads, so the library's pool would only add a hand-over.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        yield
    except RewardserveError as error:
        sys.exit(f"{program}: error: {error}")
    except BrokenPipeError:  # As with `| head`.
        os._exit(_SIGNAL_STATUS_BASE + signal.SIGPIPE)
    except KeyboardInterrupt:
        # A normal exit would wait for the model's thread, perhaps through a long download.
        os._exit(_SIGNAL_STATUS_BASE + signal.SIGINT)
