"""The connector against vLLM 0.27.1's classes, and vllm-ascend's tensors."""

import os
import subprocess
from pathlib import Path

import pytest

from .. import older
from ..clients import stack


@pytest.mark.timeout(1200)  # may install vLLM, and download the older wheel
def test_the_older_interface_hands_over_tuples_of_k_and_v_and_of_mla():
    stack.install_vllm()
    done = subprocess.run(
        [stack.VLLM.with_name("python"), Path(__file__).with_name("older_interface.py")],
        env=os.environ | stack.VLLM_ENVIRONMENT | {"PYTHONPATH": older.python_path()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(f"checked against {older.VERSION}\n")
