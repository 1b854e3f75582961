"""The commands of docs/walkthrough.md print what it shows, with two network namespaces as its hosts."""

import asyncio
import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download
from support import any_transport
from support.confine import two_hosts

from ..clients import stack

pytestmark = pytest.mark.timeout(1200)  # It may install vLLM, and download the model.

PAGE = (stack.ROOT / "docs" / "walkthrough.md").read_text()
# Step 1 installs, which takes a network.
BLOCKS = re.findall(r"^```(sh|text)\n(.*?)^```", PAGE[PAGE.index("\n## 2. ") :], re.M | re.S)
WHERE = {"# On A": "A", "# On B": "B", "# On both hosts": "AB"}
END = "\nThe block has ended.\n"


class Shell:
    """A user's, which stops at a command that fails."""

    def __init__(self, process, home):
        self._process, self._home = process, home

    async def run(self, commands):
        self._process.stdin.write(f"{commands}printf '{END}'\n".encode())
        try:
            return (await self._process.stdout.readuntil(END.encode())).decode().removesuffix(END)
        except asyncio.IncompleteReadError as ended:
            logs = (log.read_text()[-4000:] for log in self._home.glob("*.log"))
            pytest.fail("\n".join([commands, ended.partial.decode(), *logs]))


@contextlib.asynccontextmanager
async def shell_on(host, home):
    """It has its own pids, or kvflow would see one host. All that it starts ends with it."""
    home.mkdir()
    process = await asyncio.create_subprocess_exec(
        *f"nsenter --target {host.pid} --user --net --preserve-credentials".split(),
        *["unshare", "--pid", "--mount-proc", "--kill-child", "bash", "-e", "-o", "pipefail"],
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        cwd=home,
        env={
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{stack.VLLM.parent}:{os.environ['PATH']}",
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "VLLM_NO_USAGE_STATS": "1",
        },
    )
    try:
        yield Shell(process, home)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


def received_nbytes(host):
    return int(re.search(r"wire: *(\d+)", Path(f"/proc/{host.pid}/net/dev").read_text())[1])


@any_transport
async def test_the_walkthrough_serves_a_request_whose_kv_crosses_the_wire(new_lab, tmp_path):
    stack.install_vllm()
    snapshot_download(re.search(r"^MODEL=(.*)", PAGE, re.M)[1], allow_patterns=["*.json", "*.safetensors"])
    async with new_lab:
        a, b = await two_hosts(new_lab)
        async with shell_on(a, tmp_path / "a") as on_a, shell_on(b, tmp_path / "b") as on_b:
            shells, secret, printed = {"A": on_a, "B": on_b}, "", ""
            for kind, text in BLOCKS:
                if kind == "text":
                    for line in text.splitlines():
                        shown = ".*".join(map(re.escape, line.split("...")))
                        assert re.search(f"^{shown}$", printed, re.M), f"{line}\nis not in\n{printed}"
                    continue
                for host in WHERE[text.partition("\n")[0]]:
                    printed = await shells[host].run(text.replace("PASTE_THE_SECRET", secret))
                secret = secret or printed.strip()
        reported = float(re.search(r"^vllm:kvflow_transfer_bytes_total\S* (.*)", PAGE, re.M)[1])
        assert received_nbytes(b) > reported > 0
