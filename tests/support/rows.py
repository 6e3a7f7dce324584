"""Labelled rows, as rewardtrain reads them."""

from rewardserve.data.sample import as_turns
from rewardtrain.data import read_rows
from rewardtrain.settings import DataSettings
from tests.support.files import write_rows


def read(path, **settings):
    return read_rows(str(path), DataSettings(data="", **settings))


def one(tmp_path, row, **settings):
    return read(write_rows(tmp_path / "rows.jsonl", [row]), **settings)[0]


def ranking(row):
    answers = [sample.text for sample in row.samples()]
    return as_turns(row.prompt, "user"), [(answers[a], answers[b]) for a, b in row.preferences()]
