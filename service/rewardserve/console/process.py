"""How a command's process starts and ends."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rewardserve.errors import RewardserveError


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
        os._exit(141)
    except KeyboardInterrupt:
        os._exit(130)  # A normal exit would wait for the model's thread, perhaps through a long download.
