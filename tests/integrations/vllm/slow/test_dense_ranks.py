"""Data parallelism with no experts, where vLLM makes each rank an engine of its own, and with no draft."""

import contextlib
import itertools
import socket

import pytest

from ..clients import check_handoff, fresh, idle, random_model, tokens
from .gpu_runner import PROBE, in_workers, interpreted_stack
from .ranks import TWO_RANKS, counting_by_rank, on_rank, receipt_from

pytestmark = pytest.mark.timeout(1800)

ARGUMENTS = *PROBE, *TWO_RANKS, "--async-scheduling", "--distributed-executor-backend", "uni"
PROMPTS = [list(range(length, 2 * length)) for length in (2, 32, 33, 70)]


def two_ports(stack):
    """The first of two consecutive ones, which `stack` holds."""
    while True:
        first, second = stack.free_port(), stack.enter_context(socket.socket())
        second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with contextlib.suppress(OSError):
            second.bind(("127.0.0.1", first + 1))
            return first


async def test_each_rank_takes_its_own_port_and_hands_over_to_either_rank(tmp_path):
    model, prompt = random_model(tmp_path / "model", "llama"), PROMPTS[-1]
    with interpreted_stack(tmp_path) as stack:
        port = two_ports(stack)
        prefill = stack.vllm("prefill", "kv_producer", model, *ARGUMENTS, listen=f"127.0.0.1:{port}")
        decode = stack.vllm("decode", "kv_consumer", model, *ARGUMENTS)
        *_, alone = await check_handoff(stack.proxy(prefill, decode), prefill, decode, PROMPTS)
        for server in (prefill, decode):
            features = await in_workers(server, "features")
            assert (features["steps_in_flight"], features["ranks_in_lockstep"]) == (2, 1)

        for sender, receiver in itertools.product((0, 1), repeat=2):
            params = await receipt_from(prefill, sender, prompt, salt := fresh())
            assert f"127.0.0.1:{port + sender}" in params["kvflow_tickets"][0]
            async with counting_by_rank(decode, "external_kv_transfer") as loaded:
                assert await tokens(decode, prompt, salt, params=params, **on_rank(receiver)) == alone
            assert loaded[receiver] == len(prompt) - 1
        await idle(prefill)
