"""Download what the tests need, and then run pytest with these arguments in namespaces of its own."""

import os
import subprocess
import sys

import pytest

from ..chaos import sandbox
from . import model
from .paths import HERE, PROGRAMS, ROOT, RUNS

if sandbox.inside():
    del os.environ["KVFLOW_SECRET"]  # The fleet has its own.
    os.environ["PATH"] = f"{PROGRAMS}:{os.environ['PATH']}"
    sys.exit(pytest.main([f"--basetemp={RUNS}", *sys.argv[1:]]))

for script in (HERE / "install", ROOT / "tests/integrations/vllm/install"):
    subprocess.run([script], env=os.environ | {"PYTHON": sys.executable}, check=True)
model.make()
sys.exit(sandbox.rerun())
