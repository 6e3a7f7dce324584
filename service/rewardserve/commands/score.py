"""`rewardserve score`: a file's rows, written out again with their scores."""

import hashlib
import json
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tqdm import tqdm

from rewardserve.api.requests import Item
from rewardserve.client import Client, Result, ServerError
from rewardserve.data.tables import Record, Renamed, check_renamed, keyed, read_table
from rewardserve.errors import SetupError, describe
from rewardserve.wire import best_first

log = logging.getLogger(__name__)

Row = dict[str, Any]
Chunk = list[tuple[Record, Row | str]]
"""Each record with its item, or with what is wrong with it."""

_FIELDS = tuple(Item.model_fields)
_CHUNK_COMPLETIONS = 64
_CHUNKS_UNDER_WAY = 3


def check_files(source: Path, output: Path | None, renamed: Renamed) -> None:
    """Before a model is loaded for nothing."""
    check_renamed(renamed, _FIELDS)
    if next(read_table(source, _FIELDS, renamed), None) is None:
        raise SetupError(f"{source} has no rows")
    if output and output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise SetupError(f"the output is JSON Lines, so {output} is no name for it")


def score_file(source: Path, output: Path | None, renamed: Renamed, client: Client, options: dict[str, Any]) -> int:
    """Gives the number of rows with an error. An `output` that has some of the rows is continued."""
    probe = client.score_items([], **options)
    options = {"details": False} | options | {"on_error": "null", "fingerprint": probe.fingerprint}
    # Kept in every row, so that a continued file cannot mix two models, or two sets of options.
    digest = hashlib.sha256(json.dumps([options, renamed], sort_keys=True).encode()).hexdigest()[:6]
    stamp = f"{probe.model}@{probe.fingerprint}/{digest}"
    read = partial(read_table, source, _FIELDS, renamed)
    records = read()
    done, bad = _skip_done(records, output, stamp) if output and output.exists() else (0, 0)
    total = sum(1 for _ in read()) if sys.stderr.isatty() else None  # Only the progress bar needs it.
    try:
        with (
            output.open("a", encoding="utf-8") if output else nullcontext(sys.stdout) as sink,
            tqdm(initial=done, total=total, unit="row", disable=None) as progress,
        ):
            for chunk in _scored_chunks(_chunks(records, renamed), client, options):
                for record, added in chunk:
                    if "error" in added:
                        bad += 1
                        progress.write(f"{source} line {record.line}: {added['error']}", sys.stderr)
                    print(json.dumps(_beside(record.values, added | {"scored_by": stamp}), default=str), file=sink)
                sink.flush()
                done += len(chunk)
                progress.update(len(chunk))
    except OSError as error:
        raise SetupError(f"cannot write {output or 'the rows'}: {error.strerror}") from None
    log.info("%d rows, %d with an error", done, bad)
    return bad


def _scored_chunks(
    chunks: Iterable[Chunk], client: Client, options: dict[str, Any]
) -> Iterator[list[tuple[Record, Row]]]:
    """In order. The next chunks are sent before this one is back, so that the model never waits."""
    senders = ThreadPoolExecutor(_CHUNKS_UNDER_WAY)
    under_way: deque[Future[list[tuple[Record, Row]]]] = deque()
    try:
        for chunk in chunks:
            under_way.append(senders.submit(_score, chunk, client, options))
            if len(under_way) == _CHUNKS_UNDER_WAY:
                yield under_way.popleft().result()
        yield from (future.result() for future in under_way)
    finally:
        senders.shutdown(wait=False, cancel_futures=True)


def _chunks(records: Iterable[Record], renamed: Renamed) -> Iterator[Chunk]:
    """Neighbours with one prompt stay together."""
    chunk: Chunk = []
    size, last_prompt = 0, None
    for record in records:
        item = record.problem or _item(record.values, renamed)
        prompt = None if isinstance(item, str) else item["prompt"]
        if size >= _CHUNK_COMPLETIONS and (prompt is None or prompt != last_prompt or size >= 64 * _CHUNK_COMPLETIONS):
            yield chunk
            chunk, size = [], 0
        chunk.append((record, item))
        size, last_prompt = size + (1 if isinstance(item, str) else _size(item) or 1), prompt
    if chunk:
        yield chunk


def _item(values: Row, renamed: Renamed) -> Row | str:
    try:
        item = {name: value for name, value in keyed(values, renamed).items() if name in _FIELDS and value is not None}
        Item.model_validate(item)
    except ValidationError as error:
        return describe(error.errors())
    except ValueError as error:
        return str(error)
    return item


def _size(item: Row) -> int:
    return len(item["completions"]) if "completions" in item else 1


def _score(chunk: Chunk, client: Client, options: dict[str, Any]) -> list[tuple[Record, Row]]:
    try:
        result = client.score_items([item for _, item in chunk if not isinstance(item, str)], **options)
    except ServerError as error:
        if error.status not in (413, 422):
            raise
        if len(chunk) > 1:  # One row has spoilt the request.
            return [pair for row in chunk for pair in _score([row], client, options)]
        return [(chunk[0][0], {"error": error.message})]
    rows, start = [], 0
    for record, item in chunk:
        if isinstance(item, str):
            rows.append((record, {"error": item}))
        else:
            rows.append((record, _columns(item, result, range(start, start := start + _size(item)))))
    return rows


def _columns(item: Row, result: Result, indices: range) -> Row:
    lists: dict[str, list[Any]] = {"score": result.scores, "advantage": result.advantages, "detail": result.details}
    if "completions" in item:
        added: Row = {f"{name}s": values[indices.start : indices.stop] for name, values in lists.items() if values}
        best = next((n for n in best_first(added.get("scores", []), []) if added["scores"][n] is not None), None)
        added |= {"best_index": best, "best": None if best is None else item["completions"][best]}
    else:
        added = {name: values[indices.start] for name, values in lists.items() if values}
    errors = (error for error in result.errors if error["index"] in indices)
    if problems := [
        f"completion {error['index'] - indices.start}:{error['message'].partition(':')[2]}" for error in errors
    ]:
        added["error"] = "; ".join(problems[:3])
    return added


def _beside(values: Row, added: Row) -> Row:
    """A column of the row's own is never overwritten."""
    return values | {_free_name(name, values): value for name, value in added.items()}


def _free_name(name: str, values: Row) -> str:
    return _free_name(f"new_{name}", values) if name in values else name


def _skip_done(records: Iterator[Record], output: Path, stamp: str) -> tuple[int, int]:
    """Reads past the rows that `output` has, and counts them, and those with an error."""
    done = bad = length = 0
    advice = "it is never overwritten, so choose another --output"
    try:
        with output.open("r+b") as file:
            for line in file:
                if not line.endswith(b"\n") and done:  # The interruption cut it off.
                    break
                row, [record] = json.loads(line), islice(records, 1)
                own = json.dumps(record.values, default=str)
                if json.dumps({name: row[name] for name in record.values}) != own:
                    raise ValueError
                if (earlier := row[_free_name("scored_by", record.values)]) != stamp:
                    raise SetupError(f"{output} was scored by {earlier}, and this is {stamp}; {advice}")
                done, bad, length = done + 1, bad + (_free_name("error", record.values) in row), length + len(line)
            file.truncate(length)
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"line {done + 1} of {output} is not this input's row with its score; {advice}") from None
    except OSError as error:
        raise SetupError(f"cannot continue {output}: {error.strerror}") from None
    log.info("continuing after %d rows", done)
    return done, bad
