import atexit
import gc
from unittest import mock

import pytest
from hypothesis import settings

from tests.support import tiny
from tests.support.servers import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
_REAL_COLLECTOR = {"freeze": gc.freeze, "unfreeze": gc.unfreeze}
atexit.register(gc.unfreeze)  # Or else Triton lists its frozen objects as leaks.


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_benchmarks.py", "test_manual.py", "test_triton.py"))


@pytest.fixture(scope="session", autouse=True)
def servers_unfreeze_nothing():
    """A server unfreezes and collects at each load, which would walk all that the tests import hundreds of times."""
    with mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None):
        yield


def pytest_runtest_logstart():
    """What outlives a test is mostly imports, which no later collection need walk."""
    gc.collect()
    _REAL_COLLECTOR["freeze"]()


@pytest.fixture
def real_collector():
    """For tests of what a server frees."""
    with mock.patch.multiple(gc, **_REAL_COLLECTOR):
        yield


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {
        "bt": tiny.save(root / "bt"),
        "orm": tiny.save(root / "orm", head="token"),
        "prm": tiny.save(root / "prm", head="token", labels=2),
        "prm3": tiny.save(root / "prm3", head="token", labels=3),
        "base": tiny.save(root / "base", head="causal"),
    }


@pytest.fixture(scope="session")
def server(folders):
    three = {"kind": "prm", "classes": ["correct", "wrong", "neutral"], "step_marker": "<extra_0>", "rendering": "chat"}
    rewards = {
        "bt": {"path": folders["bt"], "default": True},
        "orm": {"path": folders["orm"], "kind": "orm"},
        "value": {"path": folders["orm"], "kind": "value"},
        "prm": folders["prm"],
        "prm3": {"path": folders["prm3"], **three},
        "short": {"path": folders["bt"], "max_length": 40},
        "lenient": {"path": folders["bt"], "max_length": 40, "failure_score": -9, "normalize": "group"},
        "routed": {"type": "route", "by": "task", "routes": {"chat": "bt"}, "otherwise": "lenient"},
    }
    with serving(rewards) as client:
        yield client
