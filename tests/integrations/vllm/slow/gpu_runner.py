"""Servers on vLLM's GPU model runner, which the plugin runs in Triton's interpreter."""

import contextlib
import os

import aiohttp
import pytest
from support import wheels

from ..clients import new_stack

PROBE = "--worker-extension-cls", "plain_cpu.probe.Probe"


@contextlib.contextmanager
def interpreted_stack(logs):
    # Triton is not installed, since vLLM would then look for its GPU runner in every server.
    triton = wheels.unpacked(
        "triton", "3.8.0", lambda name: name.endswith((".py", ".so", ".txt", "METADATA"))
    )
    with new_stack(logs) as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(triton), prepend=os.pathsep)
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # Or vLLM turns Triton off, for want of a driver.
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")  # For `/collective_rpc`.
        yield stack


async def in_workers(server, method, *arguments):
    """Call a method in every worker of a server that was given `PROBE`, and give the first one's result."""
    body = {"method": method, "args": [str(argument) for argument in arguments]}
    async with (
        aiohttp.ClientSession(raise_for_status=True) as session,
        session.post(f"{server.url}/collective_rpc", json=body) as response,
    ):
        return (await response.json())["results"][0]
