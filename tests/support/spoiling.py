"""Changing a saved checkpoint, and what the server then says of it."""

import json

import pytest
from safetensors.torch import load_file, save_file

from rewardserve.errors import SetupError
from rewardserve.processes.serve import load_here
from tests.support.servers import configure


def refusal(path, **reward):
    with pytest.raises(SetupError) as caught:
        load_here(configure({"only": {"path": str(path), **reward}}))
    return str(caught.value)


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


def change_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))
