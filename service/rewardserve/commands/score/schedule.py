"""Which rows go into a request together. Either way they come back in the file's order, in bounded memory."""

import hashlib
import pickle
import sqlite3
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from rewardserve.commands.score.rows import Group, Scorer, completions_in
from rewardserve.data.item import MAX_ITEMS, Item
from rewardserve.data.item_reader import Row
from rewardserve.data.sample import prompt_key
from rewardserve.data.tables import Record
from rewardserve.errors import SetupError

Read = Callable[[], Iterator[Record]]
Scored = Generator[tuple[Record, Row], None, None]
Schedule = Callable[[Read, int, Scorer], Scored]

_CHUNK_COMPLETIONS = 64
_MOST_CHUNK_COMPLETIONS = 64 * _CHUNK_COMPLETIONS
"""At this size a chunk ends, even among neighbours with one prompt."""
_CHUNKS_UNDER_WAY = 3
_MAX_GROUP_BYTES = 2**28


def in_order(read: Read, skip: int, scorer: Scorer) -> Scored:
    """For scores that depend on their own row alone."""
    records = islice(read(), skip, None)
    groups = (([record], [scorer.item(record)]) for record in records)
    return _scored(groups, scorer)


def by_prompt(read: Read, skip: int, scorer: Scorer) -> Scored:
    """A prompt's rows are scored together wherever they lie, even among those that are skipped."""
    try:
        with closing(sqlite3.connect("")) as spool:  # A temporary file, which is gone however the run ends.
            spool.execute("CREATE TABLE items (number INTEGER PRIMARY KEY, prompt BLOB, item BLOB)")
            spool.execute("CREATE TABLE results (number INTEGER PRIMARY KEY, columns BLOB)")
            spool.executemany("INSERT INTO items VALUES (?, ?, ?)", _spooled(read(), scorer))
            spool.execute("CREATE INDEX by_prompt ON items (prompt)")
            with closing(_scored(_groups(spool, skip), scorer)) as results:
                for number, record in islice(enumerate(read()), skip, None):
                    yield record, _result_of(number, results, spool)
    except sqlite3.Error as error:
        raise SetupError(f"cannot keep the rows in a temporary file: {error}; TMPDIR says where it goes") from None


def _spooled(records: Iterable[Record], scorer: Scorer) -> Iterator[tuple[int, bytes, bytes]]:
    for number, record in enumerate(records):
        item = scorer.item(record)
        key = str(number)  # A bad row is a group of its own.
        if completions_in(item):
            key = prompt_key(Item.model_validate(item).samples()[0])
        yield number, hashlib.sha256(key.encode()).digest()[:16], pickle.dumps(item)


def _groups(spool: sqlite3.Connection, skip: int) -> Iterator[tuple[list[int], Group]]:
    """In the order in which their rows are needed."""
    prompts = "SELECT prompt FROM items WHERE number >= ? GROUP BY prompt ORDER BY min(number)"
    for prompt in spool.execute(prompts, [skip]):
        count, size = spool.execute("SELECT count(*), sum(length(item)) FROM items WHERE prompt = ?", prompt).fetchone()
        rows = spool.execute("SELECT number, item FROM items WHERE prompt = ? ORDER BY number", prompt)
        if count > MAX_ITEMS or size > _MAX_GROUP_BYTES:
            for number, _ in rows:
                yield [number], [f"its prompt has {count} rows, more than a request holds"]
        else:
            pickled_items = dict(rows)
            yield list(pickled_items), list(map(pickle.loads, pickled_items.values()))


def _result_of(number: int, results: Iterator[tuple[int, Row]], spool: sqlite3.Connection) -> Row:
    """Results for later rows that come first wait on disk."""
    kept = spool.execute("SELECT columns FROM results WHERE number = ?", [number]).fetchone()
    if kept:
        columns: Row = pickle.loads(kept[0])
        return columns
    for other, columns in results:
        if other == number:
            return columns
        spool.execute("INSERT INTO results VALUES (?, ?)", [other, pickle.dumps(columns)])
    raise SetupError("the input file has changed while it was being scored")


def _scored[T](groups: Iterable[tuple[list[T], Group]], scorer: Scorer) -> Generator[tuple[T, Row], None, None]:
    """Each row's label with its columns. The next chunks are sent before this one is back, so the model never waits."""
    senders = ThreadPoolExecutor(_CHUNKS_UNDER_WAY)
    under_way: deque[tuple[list[T], Future[list[Row]]]] = deque()

    def oldest() -> Iterator[tuple[T, Row]]:
        labels, columns = under_way.popleft()
        return zip(labels, columns.result(), strict=True)

    try:
        for labels, chunk in _chunks(groups):
            under_way.append((labels, senders.submit(scorer.columns, chunk)))
            if len(under_way) == _CHUNKS_UNDER_WAY:
                yield from oldest()
        while under_way:
            yield from oldest()
    finally:
        senders.shutdown(wait=False, cancel_futures=True)


def _chunks[T](groups: Iterable[tuple[list[T], Group]]) -> Iterator[tuple[list[T], list[Group]]]:
    """Neighbours with one prompt stay together, so that it runs once."""
    labels: list[T] = []
    chunk: list[Group] = []
    size = 0
    last_prompt = None
    for group_labels, group in groups:
        prompt = None if isinstance(group[0], str) else group[0]["prompt"]
        if _ends_chunk(size, prompt, last_prompt):
            yield labels, chunk
            labels = []
            chunk = []
            size = 0
        labels += group_labels
        chunk.append(group)
        size += sum(completions_in(item) or 1 for item in group)
        last_prompt = prompt
    if chunk:
        yield labels, chunk


def _ends_chunk(size: int, next_prompt: object, last_prompt: object) -> bool:
    if size < _CHUNK_COMPLETIONS:
        return False
    same_prompt = next_prompt is not None and next_prompt == last_prompt
    return not same_prompt or size >= _MOST_CHUNK_COMPLETIONS
