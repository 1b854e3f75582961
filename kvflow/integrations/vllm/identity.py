"""The identity of a vLLM server's model."""

from typing import Any

from ...errors import InvalidArgumentError
from ..common.identity import Identity, digest_of
from .checkpoints import Hub, weights_of
from .configuration import started_at
from .options import Options

_MODEL_FIELDS = ("hf_config", "dtype", "quantization", "quantization_config", "model_class_overrides")
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")


def identity_of(config: Any, options: Options, hub: Hub) -> Identity:
    model, settings = config.model_config, []
    if not options.model_id:
        fields = [getattr(model, name, None) for name in _MODEL_FIELDS]
        fields += [getattr(model.multimodal_config, name, None) for name in _MEDIA_FIELDS]
        settings.append(f"configuration {digest_of(fields)}")
    if config.load_config.load_format == "dummy":
        settings.append("dummy weights")
    # LongRoPE picks its factors, for every position, by the server's longest context.
    if "longrope" in str(getattr(model.hf_text_config, "rope_parameters", "")):
        settings.append(f"max_model_len {model.max_model_len}")
    settings += [f"dtype {model.dtype}", f"cache dtype {config.cache_config.cache_dtype}"]
    return Identity(options.model_id or _weights(config, hub), ", ".join(settings))


def _weights(config: Any, hub: Hub) -> str:
    model, speculative, started = config.model_config, config.speculative_config, started_at(config)
    try:
        named = f"weights {weights_of(model, config.load_config, hub, started)}"
        draft = speculative and speculative.draft_model_config
        if draft and draft.model != model.model:
            load = speculative.draft_load_config or config.load_config
            named += (
                f", draft {weights_of(draft, load, hub, started, getattr(speculative, 'subfolder', None))}"
            )
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"kvflow's connector cannot tell these weights from another model's: {error}; name them with "
            '"model_id" in kv_connector_extra_config, and give other weights another name'
        ) from error
    return named
