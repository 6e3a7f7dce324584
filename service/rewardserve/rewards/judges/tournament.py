"""Who meets whom among one prompt's completions, and how they stand afterwards."""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping

from rewardserve.errors import ItemError, NoVerdict
from rewardserve.rewards.protocol import ItemScore

Pair = tuple[int, int]
Leans = Mapping[Pair, float | ItemError]
"""1 if the first of the pair is better, -1 if the second is, and 0 for neither."""


class Tournament:
    def __init__(
        self, texts: Mapping[int, str], opponents: int | None, ask: Callable[[list[Pair]], Awaitable[Leans]]
    ) -> None:
        """With `opponents`, the distinct texts stand in a ring, and each meets that many of its neighbours."""
        self._texts, self._reach, self._ask = texts, opponents and opponents // 2, ask
        self._leans: dict[Pair, float | ItemError] = {}

    async def standings(self) -> dict[int, ItemScore | ItemError]:
        """A completion that cannot be judged must not take its group with it, so the others go on without it."""
        entrants = {text: index for index, text in self._texts.items()}
        entrant_of = {index: entrants[text] if self._reach else index for index, text in self._texts.items()}
        # In an order that neither a completion's place in the request nor its quality decides.
        playing = sorted(set(entrant_of.values()), key=lambda n: hashlib.sha256(self._texts[n].encode()).digest())
        results: dict[int, ItemScore | ItemError] = {}
        while failed := await self._play(playing):
            results |= failed
            playing = [index for index in playing if index not in failed]
        if len(playing) == 1 and results and list(entrant_of.values()).count(playing[0]) == 1:
            results[playing[0]] = NoVerdict("no other completion of its prompt could be judged")
        else:
            results |= {index: self._score(index, others) for index, others in self._opponents(playing).items()}
        return {index: results[entrant] for index, entrant in entrant_of.items()}

    def _opponents(self, playing: list[int]) -> dict[int, set[int]]:
        reach = min(self._reach or len(playing), len(playing) // 2)
        return {
            index: {playing[(place + step) % len(playing)] for step in range(-reach, reach + 1)} - {index}
            for place, index in enumerate(playing)
        }

    async def _play(self, playing: list[int]) -> dict[int, ItemError]:
        """Gives those that cannot be judged."""
        await self._meet((index, other) for index, others in self._opponents(playing).items() for other in others)
        if not self._judged(playing):  # In a ring, one may fail only by standing between two that cannot be judged.
            await self._meet(_both_orders(zip(playing, playing[2:], strict=False)))
        if judged := self._judged(playing):
            await self._meet(_both_orders((index, min(judged)) for index in playing if index not in judged))
        left, judged = set(playing), self._judged(playing)
        errors = {pair: lean for pair, lean in self._leans.items() if isinstance(lean, ItemError)}
        errors = {pair: error for pair, error in errors.items() if left.issuperset(pair)}
        never = {index: error for pair, error in errors.items() for index in pair if judged and index not in judged}
        return never or _worst_first(errors)

    def _judged(self, playing: list[int]) -> set[int]:
        """Those that have had a verdict."""
        pairs = (pair for pair, lean in self._leans.items() if not isinstance(lean, ItemError))
        return {index for pair in pairs for index in pair}.intersection(playing)

    async def _meet(self, pairs: Iterable[Pair]) -> None:
        new = [(a, b) for a, b in pairs if (a, b) not in self._leans and self._texts[a] != self._texts[b]]
        self._leans |= await self._ask(new)

    def _score(self, index: int, others: set[int]) -> ItemScore:
        record = dict.fromkeys(("wins", "ties", "losses", "flips"), 0)
        for other in others:
            first, second = self._leans.get((index, other), 0), self._leans.get((other, index), 0)
            agreed = first if isinstance(second, float | int) and first == -second else None
            record["wins" if agreed == 1 else "losses" if agreed == -1 else "ties"] += 1
            record["flips"] += agreed is None
        share = (record["wins"] + record["ties"] / 2) / len(others) if others else 0.5
        return ItemScore(share, detail={"record": record})


def _both_orders(pairs: Iterable[Pair]) -> list[Pair]:
    return [pair for a, b in pairs for pair in ((a, b), (b, a))]


def _worst_first(errors: dict[Pair, ItemError]) -> dict[int, ItemError]:
    """The ones with the most errors, until no error is left."""
    failed: dict[int, ItemError] = {}
    while errors:
        counts = Counter(index for pair in errors for index in pair)
        most = max(counts.values())
        worst = {index for index, count in counts.items() if count == most}
        failed |= {index: error for pair, error in errors.items() for index in worst.intersection(pair)}
        errors = {pair: error for pair, error in errors.items() if worst.isdisjoint(pair)}
    return failed
