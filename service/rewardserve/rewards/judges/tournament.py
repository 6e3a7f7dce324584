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
        self._texts = texts
        self._reach = opponents // 2 if opponents else None
        """How many neighbours it meets on each side."""
        self._ask = ask
        self._leans: dict[Pair, float | ItemError] = {}

    async def standings(self) -> dict[int, ItemScore | ItemError]:
        """A completion that cannot be judged must not take its group with it, so the others go on without it."""
        entrant_of = self._entrants()
        # In an order that neither a completion's place in the request nor its quality decides.
        playing = sorted(set(entrant_of.values()), key=self._digest)
        results: dict[int, ItemScore | ItemError] = {}
        while True:
            failed = await self._play(playing)
            if not failed:
                break
            results |= failed
            playing = [index for index in playing if index not in failed]
        is_last_left = len(playing) == 1 and bool(results)
        if is_last_left and list(entrant_of.values()).count(playing[0]) == 1:
            results[playing[0]] = NoVerdict("no other completion of its prompt could be judged")
        else:
            results |= {index: self._score(index, others) for index, others in self._opponents(playing).items()}
        return {index: results[entrant] for index, entrant in entrant_of.items()}

    def _entrants(self) -> dict[int, int]:
        """For each completion, the one that plays for it. In a ring, equal texts enter only once."""
        if not self._reach:
            return {index: index for index in self._texts}
        by_text = {text: index for index, text in self._texts.items()}
        return {index: by_text[text] for index, text in self._texts.items()}

    def _digest(self, index: int) -> bytes:
        return hashlib.sha256(self._texts[index].encode()).digest()

    def _opponents(self, playing: list[int]) -> dict[int, set[int]]:
        reach = min(self._reach or len(playing), len(playing) // 2)
        opponents = {}
        for place, index in enumerate(playing):
            neighbours = {playing[(place + step) % len(playing)] for step in range(-reach, reach + 1)}
            opponents[index] = neighbours - {index}
        return opponents

    async def _play(self, playing: list[int]) -> dict[int, ItemError]:
        """Gives those that cannot be judged."""
        await self._meet((index, other) for index, others in self._opponents(playing).items() for other in others)
        if not self._judged(playing):  # In a ring, one may fail only by standing between two that cannot be judged.
            await self._meet(_both_orders(zip(playing, playing[2:], strict=False)))
        judged = self._judged(playing)
        if judged:
            await self._meet(_both_orders((index, min(judged)) for index in playing if index not in judged))
        return self._failures(playing)

    def _failures(self, playing: list[int]) -> dict[int, ItemError]:
        """Those that had no verdict although others did, or else those with the most errors."""
        players = set(playing)
        errors = {
            pair: lean for pair, lean in self._leans.items() if isinstance(lean, ItemError) and players.issuperset(pair)
        }
        judged = self._judged(playing)
        never_judged = {}
        for pair, error in errors.items():
            for index in pair:
                if judged and index not in judged:
                    never_judged[index] = error
        return never_judged or _worst_first(errors)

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
            as_first = self._leans.get((index, other), 0)
            as_second = self._leans.get((other, index), 0)
            orders_agree = isinstance(as_second, float | int) and as_first == -as_second
            if not orders_agree:
                record["flips"] += 1
                record["ties"] += 1
            elif as_first == 1:
                record["wins"] += 1
            elif as_first == -1:
                record["losses"] += 1
            else:
                record["ties"] += 1
        points = record["wins"] + record["ties"] / 2
        share = points / len(others) if others else 0.5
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
