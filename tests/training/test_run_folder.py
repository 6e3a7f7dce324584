"""Where a run writes: what can go wrong there is said early, and a run that was begun can go on."""

import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from rewardserve.errors import SetupError
from rewardtrain.loop import RewardTrainer
from rewardtrain.run_folder import RunFolder
from tests.support.training import ROWS, train


@pytest.fixture
def interrupted(tmp_path, folders, monkeypatch):
    """Leaves a state after the first of two steps."""

    def begin(rows):
        step = RewardTrainer.training_step

        def interrupt(trainer, *arguments):
            if trainer.state.global_step:
                raise KeyboardInterrupt
            return step(trainer, *arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(RewardTrainer, "training_step", interrupt)
            go_on(rows)
        return tmp_path / "bt.unfinished/run.json"

    def go_on(rows, **options):
        return train(tmp_path, "bt", folders["base"], rows, epochs=1, save_steps=1, **options)

    return SimpleNamespace(begin=begin, go_on=go_on)


def test_a_mount_point_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "disk_partitions", lambda _: [SimpleNamespace(mountpoint=str(tmp_path))])
    with pytest.raises(SetupError, match=f"is a mount point.* --output {tmp_path}/model"):
        RunFolder(tmp_path)


def test_a_second_run_with_one_output_is_refused_and_harms_nothing(tmp_path, folders):
    with (first := RunFolder(tmp_path / "bt")).held():
        first.examples_file.write_text("its examples")
        with pytest.raises(SetupError, match="another run is writing"):
            train(tmp_path, "bt", folders["base"])
        assert first.examples_file.read_text() == "its examples"
    assert not first.folder.exists()


def test_too_little_room_is_refused_before_training(tmp_path, folders, monkeypatch):
    size = (Path(folders["bt"]) / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * size))
    with pytest.raises(SetupError, match=r"the run needs .* MB are free; .* raise --save-steps"):
        train(tmp_path, "bt", folders["bt"], epochs=1, save_steps=1)
    train(tmp_path, "bt", folders["bt"], epochs=1)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), RuntimeError("unexpected pos")])
def test_a_disk_that_fills_is_named(tmp_path, monkeypatch, interrupted, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(SetupError, match=r"cannot write in .*bt\.unfinished, which has .* free"):
        interrupted.go_on(ROWS["bt"])


def test_a_checkpoint_that_cannot_be_moved_into_place_is_kept(tmp_path):
    run_folder = RunFolder(tmp_path / "out")
    with (
        pytest.raises(SetupError, match="the checkpoint is in") as refusal,
        run_folder.held(),
        run_folder.publishing() as folder,
    ):
        (folder / "config.json").touch()
        (tmp_path / "out/other").mkdir(parents=True)
    assert (Path(str(refusal.value).rpartition(" ")[2]) / "config.json").exists()


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        ({"history": [["Hello", "Hi"]]}, "cannot check the data"),
        ({"prompt": None}, "line 1 is left out: its prompt is empty"),
    ],
)
def test_a_run_of_the_first_release_goes_on_where_only_its_reading_may_differ(interrupted, caplog, more, warning):
    file = interrupted.begin(rows := ROWS["bt"])
    with pytest.raises(SetupError, match=r"another content of the data|its prompt is empty"):
        interrupted.go_on([rows[0] | more, *rows[1:]])
    newer = ("rendering", "ties", "length_control", "objectives")
    file.write_text(
        json.dumps({name: value for name, value in json.loads(file.read_text()).items() if name not in newer})
    )
    with pytest.raises(SetupError, match="another content of the data"):
        interrupted.go_on(rows[1:])
    with pytest.raises(SetupError, match="another ties"):
        interrupted.go_on(rows, ties=True)
    interrupted.go_on([rows[0] | more, *rows[1:]])
    assert warning in caplog.text
