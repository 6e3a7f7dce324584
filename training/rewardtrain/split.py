"""The rows of a run, read on all the cores and kept on disk: those that it trains on, and those that it holds out."""

import logging
import pickle
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.data.chats import is_whole
from rewardserve.data.columns import CONTEXT, first_of
from rewardserve.data.tables import Record, column_key, keyed
from rewardserve.model.arrays import Ints
from rewardtrain.data import Problem, checked, parse, read_records
from rewardtrain.data.groups import group_key
from rewardtrain.data.rows import Row
from rewardtrain.parallel import in_parallel, progress_of
from rewardtrain.settings import Settings
from rewardtrain.spool import Spool

log = logging.getLogger(__name__)

_FACTS = np.dtype([("place", "f8"), ("group", "S16"), ("has_neutral", "?"), ("is_read_anew", "?")])


@dataclass(frozen=True)
class Split:
    rows: Spool[Row]
    facts: NDArray[Any]
    """For each row, its `_FACTS`."""
    training: Ints
    held_out: Ints
    is_read_anew: bool
    """For a run that 0.1.0 began: whether it may have made other tokens of these rows, and so another digest."""

    @property
    def has_neutral(self) -> bool:
        return bool(self.facts["has_neutral"][np.concatenate([self.training, self.held_out])].any())


def read_split(settings: Settings, file: Path, is_of_first_release: bool = False) -> Split:
    """0.1.0 took some rows that are bad ones now, so a run that it began goes on without them."""
    rows: Spool[Row] = Spool(file)
    objectives = [column_key(name) for name in settings.objectives]
    pack = partial(_pack, settings, objectives, is_of_first_release)
    left_out = []

    def read(source: str, split: str | None) -> Iterator[tuple[Any, ...]]:
        """Appends each row to the spool, and yields its facts."""
        records = read_records(source, settings.model_copy(update={"split": split}), objectives)
        without_raw = (record._replace(raw=None) for record in records)
        with closing(in_parallel(pack, without_raw)) as results:
            kept = filter(is_kept, progress_of("reading", iterable=results))
            for pickled, facts in checked(kept, source):
                append(pickled)
                yield facts

    def is_kept(result: object) -> bool:
        if is_of_first_release and isinstance(result, Problem):
            log.warning("line %d is left out: %s", *result)
            left_out.append(result.line)
            return False
        return True

    with rows.filling() as append:
        facts = np.fromiter(read(settings.data, settings.split), _FACTS)
        data_rows = np.arange(len(facts))
        if settings.validation_data:
            validation_facts = np.fromiter(read(settings.validation_data, None), _FACTS)
            facts = np.concatenate([facts, validation_facts])
            held_out = np.arange(len(data_rows), len(facts))
        else:
            held_out = data_rows[facts["place"] < settings.validation]
    has_held_out_prompt = np.isin(facts["place"][data_rows], facts["place"][held_out])
    training = data_rows[~has_held_out_prompt]
    is_read_anew = bool(left_out or facts["is_read_anew"].any())
    return Split(rows, facts, training, held_out, is_read_anew)


def _pack(
    settings: Settings, objectives: list[str], is_of_first_release: bool, record: Record
) -> tuple[bytes, tuple[Any, ...]] | Problem:
    """The record's row, pickled, and its `_FACTS`."""
    row = parse(record, settings, objectives)
    if isinstance(row, Problem):
        return row
    is_read_anew = is_of_first_release and _is_read_anew(row, keyed(record.values))
    return pickle.dumps(row), (row.place, group_key(row), row.has_neutral, is_read_anew)


def _is_read_anew(row: Row, values: dict[str, Any]) -> bool:
    repeats_prompt = isinstance(values.get("prompt"), list) and is_whole(values.get("chosen"))
    return not row.is_plain or repeats_prompt or first_of(values, CONTEXT) is not None
