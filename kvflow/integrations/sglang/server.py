"""What the running SGLang server says of itself: this scheduler's rank, its model, and its metrics."""

import functools
from collections.abc import Callable
from typing import Any

import psutil
from huggingface_hub import snapshot_download
from sglang.srt import runtime_context as context
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import ModelConfig

from ...errors import InvalidArgumentError
from ..common.checkpoints import Checkpoint
from ..common.heads import heads_over_ranks
from ..common.identity import Identity, digest_of, weights_of
from ..common.options import CommonOptions
from ..common.stats import PrometheusMetrics, Stats
from .ranks import Rank


def rank() -> Rank:
    parallel = context.get_parallel()
    if parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1 or parallel.enable_kv_cache_sharding:
        raise InvalidArgumentError("kvflow's back ends support neither context parallelism nor KV sharding")
    dp = parallel.attn_dp_rank if parallel.dp_size == 1 else parallel.dp_rank
    return Rank(
        parallel.attn_tp_rank,
        parallel.attn_tp_size,
        parallel.pp_rank,
        parallel.pp_size,
        dp or 0,
        parallel.num_dp_ranks,
    )


@functools.cache
def models() -> list[Any]:
    """The configurations of the model, and of its draft if it has one."""
    arguments, spec = context.get_server_args(), context.get_spec()
    found = [ModelConfig.from_server_args(arguments)]
    if spec.speculative_algorithm and (path := spec.speculative_draft_model_path):
        revision = spec.speculative_draft_model_revision
        found.append(ModelConfig.from_server_args(arguments, path, revision, is_draft_model=True))
    return found


def heads(own: int) -> int:
    """A layer's KV heads over all ranks."""
    return heads_over_ranks(own, rank().tp_size, models())


def identity(options: CommonOptions) -> Identity:
    settings, model = context.get_model(), models()[0]
    named = [] if options.model_id else [f"configuration {digest_of([model.hf_config, model.quantization])}"]
    if settings.load_format == "dummy":
        named.append("dummy weights")
    if settings.quantization_param_path:  # It has the scales of an 8-bit cache.
        with open(settings.quantization_param_path, "rb") as scales:
            named.append(f"scales {digest_of(scales.read())}")
    if context.get_lora().enable_lora:
        named.append(f"adapters {_adapters()}")
    named += [f"dtype {model.dtype}", f"cache dtype {settings.kv_cache_dtype}"]
    if draft_dtype := context.get_spec().speculative_draft_kv_cache_dtype:
        named.append(f"draft's cache dtype {draft_dtype}")
    if recurrent := mambaish_config(model):
        dtypes = recurrent.mamba2_cache_params.dtype
        named.append(f"state dtypes {dtypes.conv} and {dtypes.temporal}")
    named.append(f"pages of {context.get_schedule().page_size}")
    return Identity(options.model_id or _weights(options.SOURCE), ", ".join(named))


@functools.cache
def observer() -> Callable[[Stats], None]:
    """Adds to this scheduler's series on SGLang's `/metrics`."""
    if not context.get_observability().enable_metrics:
        return lambda _: None
    parallel = context.get_parallel()
    labels = {
        "model_name": context.get_serving().served_model_name,
        "tp_rank": parallel.tp_rank,
        "pp_rank": parallel.pp_rank,
        "dp_rank": rank().dp,
    }
    return PrometheusMetrics("sglang:", list(labels)).observer(list(labels.values()))


def _weights(options: str) -> str:
    load_format = context.get_model().load_format
    loaders = load_format, context.get_spec().speculative_draft_load_format or load_format
    model, *draft = map(_checkpoint, models(), loaders)
    return weights_of(model, next(iter(draft), None), _downloaded, _started(), options)


def _adapters() -> str:
    """SGLang knows those of `--lora-paths` by name and path alone."""
    weights = {}
    for adapter in context.get_lora().lora_paths or ():
        try:
            weights[adapter.lora_id] = Checkpoint(adapter.lora_path, None).weights(_downloaded, _started())
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"kvflow cannot tell the adapter {adapter.lora_name!r} from another: {error}"
            ) from error
    return digest_of(weights)


def _started() -> int:
    return int(psutil.Process().create_time() * 1e9)


def _checkpoint(model: Any, loader: str) -> Checkpoint:
    return Checkpoint(
        model.model_path,
        model.hf_config,
        loader,
        model.revision,
        context.get_model().download_dir,
        remote=getattr(model, "model_weights", None),
        media=model.is_multimodal,
    )


def _downloaded(name: str, revision: str | None, directory: str | None) -> str:
    return snapshot_download(
        name, revision=revision, cache_dir=directory, local_files_only=True, ignore_patterns="*"
    )
