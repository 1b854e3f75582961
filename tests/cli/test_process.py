"""The harness's child processes."""

import os
import subprocess
import sys
from importlib import import_module

import pytest

import kvflow
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.process import Process

# The child starts a program that holds stdout open, and waits for it without returning to its loop.
BUSY = """
import importlib, signal
from kvflow.cli.harness.process import Process

child = Process(importlib.import_module, "os")
child.send("system", "echo busy; exec sleep 600")
signal.pause()
"""


def test_a_busy_child_and_what_it_started_end_with_the_parent():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "busy\n"
        parent.kill()
        assert parent.communicate(timeout=60)[0] == ""


def test_errors_reach_the_parent_and_the_child_goes_on():
    with Process(import_module, "os") as child:
        with pytest.raises(MeasurementError, match="stat: FileNotFoundError"):
            child.call("stat", "/no/such/file")
        assert child.call("getppid") == os.getpid()


def test_the_first_reply_raises_the_factorys_error_with_its_type():
    with Process(kvflow.empty, -1, "uint8") as child, pytest.raises(kvflow.InvalidArgumentError):
        child.call("sum")
