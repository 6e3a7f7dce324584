"""Says how many items got the failure score, and why, at a bounded rate. The server and the client both use it."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping, Sequence

_QUIET_SECONDS = 30


class FailureLog:
    """The first failure is logged at once. Those that follow are summed, and logged when the quiet time ends."""

    def __init__(self, log: logging.Logger) -> None:
        self._log, self._lock = log, threading.Lock()
        self._counts: Counter[tuple[str, float | None, str]] = Counter()
        self._quiet: threading.Timer | None = None

    def add(self, model: str, scores: Sequence[float | None], reasons: Mapping[int, str]) -> None:
        """`reasons` are the bad items' error types. Their messages might quote a caller's text."""
        with self._lock:
            self._counts.update(
                (model, scores[index], reason) for index, reason in reasons.items() if scores[index] is not None
            )
            if self._quiet is None or not self._quiet.is_alive():  # After a fork, it is not.
                self._write()

    def _end_quiet(self) -> None:
        with self._lock:
            self._quiet = None
            self._write()

    def _write(self) -> None:
        if not self._counts:
            return
        for (model, score, reason), count in self._counts.items():
            fields = {"model": model, "items": count, "error": reason}
            self._log.warning(
                "%s gave its failure score, %g, to %d items: %s", model, score, count, reason, extra={"fields": fields}
            )
        self._counts.clear()
        self._quiet = threading.Timer(_QUIET_SECONDS, self._end_quiet)
        self._quiet.daemon = True
        self._quiet.start()
