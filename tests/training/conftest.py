import sys

import pytest

from rewardtrain import cli


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs `rewardtrain` here, and gives what it printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rewardtrain", *map(str, arguments)])
        cli.main()
        return capsys.readouterr().out

    return run
