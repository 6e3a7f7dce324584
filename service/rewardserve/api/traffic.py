"""The numbers that all of a server's fronts must see at once."""

from collections.abc import Callable
from typing import Any, Self

from rewardserve.errors import Overloaded

# The cells' layout: whether the server is closing, and then each front's accepted requests and held bytes.
_CLOSING = 0
_FIRST_ACCEPTED = 1
_FIRST_HELD = 2
_CELLS_PER_FRONT = 2


class Traffic:
    """Each front writes only its own cells. So no lock is needed, and what a dead one held is easily forgotten."""

    def __init__(self, cells: Any, front: int = 0) -> None:
        self._cells = cells
        self._accepted = _FIRST_ACCEPTED + _CELLS_PER_FRONT * front
        self._held = _FIRST_HELD + _CELLS_PER_FRONT * front

    @classmethod
    def new(cls, fronts: int = 1, zeros: Callable[[int], Any] = lambda count: [0] * count) -> Self:
        return cls(zeros(1 + _CELLS_PER_FRONT * fronts))

    def of_front(self, front: int) -> "Traffic":
        return Traffic(self._cells, front)

    @property
    def closing(self) -> bool:
        return bool(self._cells[_CLOSING])

    @property
    def drained(self) -> bool:
        """Whether it is closing, and has answered every request whose body was in by then."""
        return self.closing and not any(self._cells[_FIRST_ACCEPTED::_CELLS_PER_FRONT])

    @property
    def held_bytes(self) -> int:
        return int(sum(self._cells[_FIRST_HELD::_CELLS_PER_FRONT]))

    def close(self) -> None:
        self._cells[_CLOSING] = 1

    def check_open(self) -> None:
        if self.closing:
            raise Overloaded("the server is shutting down")

    def add_requests(self, count: int) -> None:
        self._cells[self._accepted] += count

    def add_bytes(self, count: int) -> None:
        self._cells[self._held] += count

    def forget_front(self) -> None:
        self._cells[self._accepted] = self._cells[self._held] = 0
