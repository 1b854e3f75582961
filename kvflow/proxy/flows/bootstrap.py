"""One body to both workers at once, which meet in a room on prefill's bootstrap server: SGLang."""

import functools
import os

from ...control.address import Address
from ..answers import Answer
from ..attempt import Attempt
from ..engines import SGLANG
from ..failures import bad_request
from ..protocols import GENERATE
from ..request import Request
from .base import BootstrappedFlow

_MAX_IN_BATCH = 1 << 14


class Bootstrap(BootstrappedFlow):
    engine = SGLANG

    async def hand_over(self, attempt: Attempt) -> Answer:
        request = attempt.request
        size = _batch_size(request) if request.protocol is GENERATE else 0
        prefill, decode = await self._reach_both(attempt)
        server = self._bootstrap_server(prefill.worker.url).address
        host, port = _bracketed(server), server.port
        meeting: dict[str, object] = {
            "bootstrap_host": host,
            "bootstrap_port": port,
            "bootstrap_room": _room(),
        }
        if size:
            meeting = {name: [value] * size for name, value in meeting.items()}
            meeting["bootstrap_room"] = [_room() for _ in range(size)]
            if request.rank is None:  # The rooms spread a batch over the ranks.
                prefill.rank = None
        if prefill.rank is not None:
            meeting["disagg_prefill_dp_rank"] = prefill.rank
        body = request.body(**meeting)
        for call in prefill, decode:  # Not every route of SGLang's reads the rank's header.
            call.ask(
                request, body if call.rank is None else request.body(**meeting, routed_dp_rank=call.rank)
            )
        return await decode.answer()


def _room() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


@functools.lru_cache(4096)
def _bracketed(address: Address) -> str:
    return str(address).rpartition(":")[0]


def _batch_size(request: Request) -> int:
    """0 unless the request is a batch."""
    size = len(request.prompts("text", _MAX_IN_BATCH) or request.prompts("input_ids", _MAX_IN_BATCH))
    if not size:
        return 0
    if size > _MAX_IN_BATCH:
        raise bad_request(f"a batch may have at most {_MAX_IN_BATCH:,} prompts")
    sampling = request.value("sampling_params")
    for params in sampling if isinstance(sampling, list) else [sampling]:
        if isinstance(params, dict) and params.get("n") not in (None, 1):
            raise bad_request("a batch cannot have n above 1: SGLang would put an item's samples in one room")
    return size
