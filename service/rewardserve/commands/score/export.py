"""From scores to data: each prompt's good completions, in the forms that TRL's trainers read."""

import json
import logging
import math
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple, get_args

from rewardserve.config import ExportOptions, Kind, ScoreOptions
from rewardserve.data.item import Item
from rewardserve.data.item_reader import Row
from rewardserve.data.messages import Turn
from rewardserve.data.sample import Sample, as_turns, task_key
from rewardserve.errors import SetupError
from rewardserve.rewards.scoring import as_read
from rewardserve.wire import PASS_FAIL_KINDS, ModelInfo, gives_probabilities

log = logging.getLogger(__name__)

# These only compare, and have no score that means wrong.
_RELATIVE_KINDS = ("bt", "value", "rubric", "pairwise", "length", "sum", "ensemble", "route")


class _Candidate(NamedTuple):
    score: float
    turns: list[Turn]
    is_acceptable: bool


class Export:
    """A prompt's rows may lie anywhere, so they wait in a temporary file."""

    def __init__(self, wanted: ExportOptions, rewards: list[ModelInfo], options: dict[str, Any]) -> None:
        """`rewards` are the one that scores, and then its parts."""
        for reward in rewards:
            settings = reward["defaults"] | options
            if reward["kind"] in get_args(Kind) and settings.get("truncate") == "completion":
                raise SetupError("a completion that was cut would be exported unread; give --truncate error or prompt")
        self._wanted = wanted
        self._least_score = least_score(wanted, rewards)
        top_settings = rewards[0]["defaults"] | options
        self._reading = ScoreOptions(think_opened=top_settings.get("think_opened"))
        self._optional_columns: dict[str, Any] = {}
        """With their empty values. `datasets` wants a column in every row or in none."""
        self._spool = sqlite3.connect("")
        self._spool.execute("CREATE TABLE prompts (number INTEGER PRIMARY KEY, key BLOB UNIQUE, columns BLOB)")
        self._spool.execute("CREATE TABLE candidates (key BLOB, candidates BLOB)")
        self._spool.execute("CREATE INDEX by_key ON candidates (key)")

    def add(self, item: Row | str, added: Row) -> None:
        """`added` are the columns that scoring gave the item's row."""
        scores = added.get("scores", [added.get("score")])
        if isinstance(item, str) or all(score is None for score in scores):
            return
        samples = as_read(Item.model_validate(item).samples(), self._reading)
        scored = zip(samples, scores, strict=True)
        candidates = [self._candidate(sample, score) for sample, score in scored if score is not None]
        first = samples[0]
        key = task_key(first)
        prompt = pickle.dumps(self._prompt_columns(first))
        try:
            self._spool.execute("INSERT OR IGNORE INTO prompts (key, columns) VALUES (?, ?)", [key, prompt])
            self._spool.execute("INSERT INTO candidates VALUES (?, ?)", [key, pickle.dumps(candidates)])
        except sqlite3.Error as error:
            raise SetupError(f"cannot keep the rows in a temporary file: {error}; TMPDIR says where it goes") from None

    def write(self) -> None:
        [[prompts]] = self._spool.execute("SELECT count(*) FROM prompts")
        for file, rows_of in ((self._wanted.sft, self._sft), (self._wanted.preferences, self._preference)):
            if file:
                rows = (prompt | row for prompt, candidates in self._groups() for row in rows_of(candidates))
                written = _write_whole(file, rows)
                log.info("%s: %d rows from %d prompts", file, written, prompts)

    def close(self) -> None:
        self._spool.close()

    def _candidate(self, sample: Sample, score: float) -> _Candidate:
        """One that is empty, or ends inside its reasoning, is no answer to learn from, whatever it scores."""
        has_answer = (
            bool(sample.parts.answer.strip())
            or "tool_calls" in sample.last_turn
            or sample.last_turn["content"].rstrip().endswith("</tool_call>")
        )
        return _Candidate(score, sample.replies, has_answer and score >= self._least_score)

    def _prompt_columns(self, sample: Sample) -> Row:
        columns: Row = {"prompt": as_turns(sample.prompt, "user")}
        if sample.tools:  # As text, since Arrow would give every tool all the others' parameters.
            columns["tools"] = json.dumps(sample.tools)
            self._optional_columns["tools"] = "[]"
        if sample.chat_template_kwargs:
            columns["chat_template_kwargs"] = sample.chat_template_kwargs
            self._optional_columns["chat_template_kwargs"] = {}
        return columns

    def _groups(self) -> Iterator[tuple[Row, list[_Candidate]]]:
        """In the order of each prompt's first row."""
        query = "SELECT key, columns, candidates FROM prompts CROSS JOIN candidates USING (key)"
        query += " ORDER BY number, candidates.rowid"
        for (_, pickled_columns), rows in groupby(self._spool.execute(query), itemgetter(0, 1)):
            columns = pickle.loads(pickled_columns)
            lacking = {name: empty for name, empty in self._optional_columns.items() if name not in columns}
            candidates = []
            for *_, pickled_candidates in rows:
                candidates += pickle.loads(pickled_candidates)
            yield columns | lacking, candidates

    def _sft(self, candidates: list[_Candidate]) -> Iterator[Row]:
        kept = _acceptable(candidates)
        if self._wanted.keep == "best":
            kept = kept[:1]
        seen = set()
        for candidate in kept:
            text = repr(candidate.turns)
            if text not in seen:
                seen.add(text)
                yield {"completion": candidate.turns, "score": float(candidate.score)}

    def _preference(self, candidates: list[_Candidate]) -> Iterator[Row]:
        acceptable = _acceptable(candidates)
        if not acceptable:
            return
        best = acceptable[0]
        others = [candidate for candidate in candidates if candidate.turns and candidate.turns != best.turns]
        worst = min(others, key=attrgetter("score"), default=best)
        if best.score > worst.score and best.score - worst.score >= self._wanted.min_margin:
            yield {
                "chosen": best.turns,
                "rejected": worst.turns,
                "chosen_score": float(best.score),
                "rejected_score": float(worst.score),
            }


def least_score(wanted: ExportOptions, rewards: list[ModelInfo]) -> float:
    """The lowest acceptable score.

    The best of a group may still be wrong. So a reward that can tell right from wrong needs a threshold.
    """
    if wanted.min_score is not None:
        return wanted.min_score
    top = rewards[0]
    if gives_probabilities(top):
        return 1 if top["kind"] in PASS_FAIL_KINDS else 0.5
    if wanted.keep == "best" and all(reward["kind"] in _RELATIVE_KINDS for reward in rewards):
        return -math.inf
    raise SetupError(f"give --min-score, to say from which score of {top['name']} on a completion is acceptable")


def _acceptable(candidates: list[_Candidate]) -> list[_Candidate]:
    """Best first, and ties in the file's order."""
    acceptable = [candidate for candidate in candidates if candidate.is_acceptable]
    return sorted(acceptable, key=attrgetter("score"), reverse=True)


def _write_whole(file: Path, rows: Iterable[Row]) -> int:
    """The file appears only once it has every row. Gives their number."""
    unfinished = file.with_name(f"{file.name}.unfinished")
    count = 0
    try:
        with unfinished.open("w", encoding="utf-8") as lines:
            for row in rows:
                lines.write(json.dumps(row) + "\n")
                count += 1
        unfinished.replace(file)
    except (OSError, sqlite3.Error) as error:
        unfinished.unlink(missing_ok=True)
        raise SetupError(f"cannot write {file}: {error}") from None
    return count
