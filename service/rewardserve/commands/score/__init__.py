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
from rewardserve.commands.score.output import Output, Stamp
from rewardserve.commands.score.rows import Scorer
from rewardserve.commands.score.schedule import by_prompt, in_order
from rewardserve.config import ExportOptions
from rewardserve.data.item_reader import COLUMNS, ItemReader
from rewardserve.data.shapes import FURTHER_COLUMNS
from rewardserve.data.tables import Renamed, check_renamed, read_table
from rewardserve.errors import SetupError
from rewardserve.wire import rewards_under

log = logging.getLogger(__name__)


def check_files(source: Path, output: Path | None, renamed: Renamed, wanted: ExportOptions) -> None:
    """Before a model is loaded for nothing."""
    check_renamed(renamed, {*COLUMNS, *FURTHER_COLUMNS})
    if next(read_table(source, COLUMNS, renamed), None) is None:
        raise SetupError(f"{source} has no rows")
    written = list(filter(None, [output, *wanted.files]))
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
    probe, models = client.score_items([], **options), client.models()
    options = {"details": False} | options | {"on_error": "null", "fingerprint": probe.fingerprint}
    normalize = options.get("normalize") or models[probe.model]["defaults"].get("normalize")
    used = rewards_under(probe.model, models)
    schedule = by_prompt if normalize == "group" or any(each["kind"] == "pairwise" for each in used) else in_order
    read, scorer = partial(read_table, source, COLUMNS, renamed), Scorer(client, options, ItemReader(renamed, used))
    total = sum(1 for _ in read()) if sys.stderr.isatty() else None  # Only the progress bar needs it.
    with ExitStack() as stack:
        export = stack.enter_context(closing(Export(wanted, used, options))) if wanted.files else None
        output = stack.enter_context(Output(path, Stamp(probe.model, options, renamed)))
        done, bad, unsure = output.read_done(read())
        if unsure:
            with closing(schedule(read, 0, scorer)) as again:
                output.confirm(islice(again, unsure))
        if export and done:
            for record, added in output.stored_scores(islice(read(), done)):
                export.add(scorer.item(record), added)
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
