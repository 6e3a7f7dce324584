"""Our commands, run in the test's process. One of their own would spend most of its time on imports."""

import shlex
import sys
from importlib import import_module
from unittest import mock


def run_command(line):
    words = shlex.split(line)
    with mock.patch.object(sys, "argv", words):
        try:
            import_module(f"{words[0]}.cli").main()
        except SystemExit as ended:
            assert not ended.code, f"{line}: {ended.code}"
