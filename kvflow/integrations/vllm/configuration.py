"""What a server's configuration says about its KV."""

from typing import Any

from ...errors import InvalidArgumentError
from .options import Options


def check_supported(config: Any, options: Options) -> None:
    parallel, additional = config.parallel_config, config.additional_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise InvalidArgumentError("kvflow's connector does not support context parallelism")
    if isinstance(additional, dict) and additional.get("enable_kv_nz"):
        raise InvalidArgumentError("kvflow's connector cannot reorder blocks for enable_kv_nz; turn it off")
    if options.store and not config.cache_config.enable_prefix_caching:
        raise InvalidArgumentError(
            "the store needs vLLM's prefix caching, which vLLM turns off for models whose KV depends on "
            "later tokens"
        )


def identity_of(config: Any, options: Options) -> str:
    """Servers exchange KV only if this is equal."""
    model = config.model_config
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else None
    named = (model.model, model.revision, model.quantization, overrides)
    parts = [options.model_id or " ".join(str(part) for part in named if part)]
    if config.load_config.load_format == "dummy":
        parts.append("dummy weights")
    # LongRoPE picks its factors, for every position, by the server's longest context.
    if "longrope" in str(getattr(model.hf_text_config, "rope_parameters", "")):
        parts.append(f"max_model_len {model.max_model_len}")
    return ", ".join([*parts, f"cache dtype {config.cache_config.cache_dtype}"])
