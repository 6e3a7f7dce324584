"""`rewardserve score`: a file's rows, written out again with their scores."""

import logging
import sys
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rewardserve.client import Client
from rewardserve.commands.score.export import Export
from rewardserve.commands.score.output import Done, Output, Stamp
from rewardserve.commands.score.rows import Scorer
from rewardserve.commands.score.schedule import Read, Schedule, by_prompt, in_order
from rewardserve.config import ExportOptions
from rewardserve.data.item_reader import COLUMNS, ItemReader
from rewardserve.data.shapes import FURTHER_COLUMNS
from rewardserve.data.tables import Renamed, check_renamed, read_table
from rewardserve.errors import SetupError
from rewardserve.wire import ModelInfo, rewards_under

log = logging.getLogger(__name__)


def check_files(source: Path, output: Path | None, renamed: Renamed, wanted: ExportOptions) -> None:
    """Refuses a bad input or output early, so that no model is loaded for nothing."""
    check_renamed(renamed, {*COLUMNS, *FURTHER_COLUMNS})
    first_record = next(read_table(source, COLUMNS, renamed), None)
    if first_record is None:
        raise SetupError(f"{source} has no rows")
    written = [file for file in (output, *wanted.files) if file]
    for file in written:
        if file.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
            raise SetupError(f"the output is JSON Lines, so {file} is no name for it")
    if len({file.resolve() for file in written}) < len(written):
        raise SetupError("--output, --sft and --preferences each need a file of their own")
    for file in wanted.files:
        if file.exists():
            raise SetupError(f"{file} exists, and is never overwritten; choose another name")
        if not file.parent.is_dir():
            raise SetupError(f"cannot write {file}: there is no folder {file.parent}")


def score_file(
    source: Path, path: Path | None, renamed: Renamed, client: Client, options: dict[str, Any], wanted: ExportOptions
) -> int:
    """Gives the number of rows with an error. An output that has some of the rows is continued."""
    probe = client.score_items([], **options)
    models = client.models()
    options = {"details": False} | options | {"on_error": "null", "fingerprint": probe.fingerprint}
    normalize = options.get("normalize") or models[probe.model]["defaults"].get("normalize")
    rewards = rewards_under(probe.model, models)
    schedule = _choose_schedule(normalize, rewards)
    read = partial(read_table, source, COLUMNS, renamed)
    scorer = Scorer(client, options, ItemReader(renamed, rewards))
    total = sum(1 for _ in read()) if sys.stderr.isatty() else None  # Only the progress bar needs it.
    with ExitStack() as stack:
        export = None
        if wanted.files:
            export = stack.enter_context(closing(Export(wanted, rewards, options)))
        output = stack.enter_context(Output(path, Stamp(probe.model, options, renamed)))
        done, bad, _ = _resume(output, export, schedule, read, scorer)
        progress = stack.enter_context(tqdm(initial=done, total=total, unit="row", disable=None))
        for record, added in stack.enter_context(closing(schedule(read, done, scorer))):
            if "error" in added:
                bad += 1
                progress.write(f"{source} line {record.line}: {added['error']}", sys.stderr)
            if path or not export:
                output.write(record, added)
            if export:
                export.add(scorer.item(record), added)
            done += 1
            progress.update()
        if export:
            export.write()
    log.info("%d rows, %d with an error", done, bad)
    return bad


def _choose_schedule(normalize: str | None, rewards: list[ModelInfo]) -> Schedule:
    """An advantage within a group, and a pairwise judge's score, depend on the prompt's other rows."""
    if normalize == "group" or any(reward["kind"] == "pairwise" for reward in rewards):
        return by_prompt
    return in_order


def _resume(output: Output, export: Export | None, schedule: Schedule, read: Read, scorer: Scorer) -> Done:
    """Checks the rows that an earlier run left in the output, and hands them to the export."""
    done = output.read_done(read())
    if done.unsure:
        with closing(schedule(read, 0, scorer)) as rescored:
            output.confirm(islice(rescored, done.unsure))
    if export and done.rows:
        for record, added in output.stored_scores(islice(read(), done.rows)):
            export.add(scorer.item(record), added)
    return done
