"""What the proxy knows of each serving engine's own routes."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

import msgspec

from .encoding import decode
from .protocols import GENERATE, GENERATING, Protocol

_VLLM_RANK = re.compile(rb'(?m)^vllm:num_requests_running\{.*\bengine="(\d+)"')
_VLLM_CACHE = re.compile(rb"(?m)^vllm:cache_config_info\{.*")
_NUMBER = re.compile(rb'(\w+)="(\d{1,18})"')


class Size(NamedTuple):
    """0 is not known."""

    ranks: int = 0  # Data-parallel ones.
    cache_tokens: int = 0  # For each rank.


class ServingEngine(NamedTuple):
    routes: Mapping[str, Protocol]
    health: str  # It runs no forward pass.
    root_is_path: bool  # Its list of models has the weights' path as `root`.
    weights: str  # Its answer may have `model_path` and `weight_version`.
    size: str
    read_size: Callable[[bytes], Size]  # Raises ValueError.
    flush: str
    flush_advice: str  # For a server that lacks that route.
    abort: str  # If there is none, closing a request's connection is all that aborts it.


def _size_of_vllm(metrics: bytes) -> Size:
    ranks = len(set(_VLLM_RANK.findall(metrics)))
    found = _VLLM_CACHE.search(metrics)
    cache = {name: int(number) for name, number in _NUMBER.findall(found[0] if found else b"")}
    # Older releases give only the blocks, which are those of all ranks together.
    tokens = cache.get(b"num_gpu_blocks", 0) * cache.get(b"block_size", 0) // (ranks or 1)
    return Size(ranks, cache.get(b"kv_cache_size_tokens", tokens))


_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class _ServerInfo(msgspec.Struct):
    dp_size: _Count = 0
    attn_dp_size: _Count | None = None
    max_total_num_tokens: _Count = 0
    enable_hierarchical_cache: bool = False
    hicache_ratio: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None


def _size_of_sglang(server_info: bytes) -> Size:
    info: _ServerInfo = decode(server_info, _ServerInfo)
    on_host = (info.hicache_ratio or 0) if info.enable_hierarchical_cache else 1
    return Size(info.dp_size * (info.attn_dp_size or 1), int(info.max_total_num_tokens * on_host))


VLLM = ServingEngine(
    routes=GENERATING,
    health="/health",
    root_is_path=True,
    weights="/weight_info",
    size="/metrics",
    read_size=_size_of_vllm,
    flush="/reset_prefix_cache",
    flush_advice="vLLM has that route only if it was started with VLLM_SERVER_DEV_MODE=1",
    abort="",
)
SGLANG = ServingEngine(
    routes=GENERATING | {"/generate": GENERATE},
    health="/ready",
    root_is_path=False,
    weights="/model_info",
    size="/server_info",
    read_size=_size_of_sglang,
    flush="/flush_cache",
    flush_advice="--flow bootstrap is for SGLang",
    abort="/abort_request",
)
