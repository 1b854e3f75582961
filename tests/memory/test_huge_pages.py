"""Shared memory follows the size of the kernel's huge pages, which is not 2 MiB on every processor."""

import subprocess
import sys
from pathlib import Path

from support import require

STATED = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
PROGRAM = """
import numpy
from kvflow._native import Segment

steps = []
segment = Segment(129 << 20, steps.append)
print(numpy.frombuffer(segment, "uint8").ctypes.data % (64 << 20), *(step >> 20 for step in steps))
"""


def test_a_segment_is_aligned_to_the_stated_size_and_committed_in_whole_huge_pages(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require(STATED.exists(), "the kernel has no transparent huge pages")
    require(subprocess.run([*unshare, "true"]).returncode == 0, "mount namespaces are not allowed")
    (tmp_path / "size").write_text(f"{64 << 20}\n")
    script = f'mount --bind "$0" {STATED} && exec "$@"'
    command = [*unshare, "sh", "-c", script, tmp_path / "size", sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, text=True).split() == ["0", "64", "128"]
