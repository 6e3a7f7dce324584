"""What users stored with a released version still opens.

The folder 0.1.0 was written by commit d93b2db: a full fine-tune (bt), a LoRA run (orm), a prm, a frozen head, the bt's
run stopped half-way, and `score`'s output for a config that mixes them all with rules. Only plots and the Trainer's
pickled arguments are left out. It is never made again.
"""

import logging
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx

from tests.support.commands import run_command
from tests.support.files import read_rows
from tests.support.training import weights

SCORE = "rewardserve score rows.jsonl --config rewards.toml --details --device cpu --output"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def parts_of(file):
    return [detail["parts"] for row in read_rows(Path(file)) for detail in row["details"]]


def test_its_config_and_checkpoints_give_the_scores_that_they_gave():
    run_command(f"{SCORE} today.jsonl")
    earlier = parts_of("scored.jsonl")
    assert len(earlier) == 8 and len(earlier[0]) == 7
    assert parts_of("today.jsonl") == [approx(parts, abs=1e-5) for parts in earlier]


def test_an_unfinished_output_is_continued():
    output = Path("scored.jsonl")
    earlier = read_rows(output)
    kept = "".join(output.read_text().splitlines(keepends=True)[:2])
    output.write_text(kept)
    run_command(f"{SCORE} {output}")
    assert output.read_text().startswith(kept)
    assert [row["scores"] for row in read_rows(output)] == [approx(row["scores"], abs=1e-5) for row in earlier]


def test_an_unfinished_run_ends_where_the_unbroken_one_did(caplog):
    with caplog.at_level(logging.INFO):
        run_command("rewardtrain bt --recipe recipe.toml")
    assert "going on from" in caplog.text and "cannot check the data" not in caplog.text
    torch.testing.assert_close(weights("resumed"), weights("bt"), atol=1e-4, rtol=0)
