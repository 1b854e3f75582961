"""No model with a ring buffer runs on a CPU, so this checks the connector against vLLM's allocator alone."""

import os
import subprocess
from pathlib import Path

import pytest

from ..clients import stack


@pytest.mark.timeout(1200)  # may install vLLM
def test_a_load_fills_the_ring_and_the_whole_window_after_a_local_hit():
    stack.install_vllm()
    command = [stack.VLLM.with_name("python"), Path(__file__).with_name("ring_allocation.py")]
    done = subprocess.run(command, env=os.environ | stack.VLLM_ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("full 1\nwindow 3\nring 1\n")
