"""A list that lies in a file, since a million rows outgrow memory."""

import pickle
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


class Spool[T]:
    """It holds nothing open, so that any process which has the file can be handed it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ends = array("q", [0])

    @contextmanager
    def filling(self) -> Iterator[Callable[[bytes], None]]:
        """Gives a function that appends a pickled entry."""
        with self.path.open("wb") as file:

            def append(pickled: bytes) -> None:
                size = file.write(pickled)
                self._ends.append(self._ends[-1] + size)

            yield append

    def __getitem__(self, number: int) -> T:
        start, end = self._ends[number], self._ends[number + 1]
        with self.path.open("rb", buffering=0) as file:
            file.seek(start)
            entry: T = pickle.loads(file.read(end - start))
        return entry
