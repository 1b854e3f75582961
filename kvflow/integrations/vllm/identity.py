"""The identity of a vLLM server's model."""

from typing import Any

from ..common.checkpoints import Checkpoint, Hub
from ..common.identity import Identity, digest_of, weights_of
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
    speculative, draft = config.speculative_config, None
    if speculative and speculative.draft_model_config:
        load = speculative.draft_load_config or config.load_config
        draft = _checkpoint(speculative.draft_model_config, load, getattr(speculative, "subfolder", None))
    model = _checkpoint(config.model_config, config.load_config)
    return weights_of(model, draft, hub, started_at(config), Options.SOURCE)


def _checkpoint(model: Any, load: Any, subfolder: str | None = None) -> Checkpoint:
    return Checkpoint(
        model.model,
        model.hf_config,
        load.load_format,
        model.revision,
        load.download_dir,
        subfolder,
        remote=model.model_weights,
        media=bool(model.multimodal_config),
    )
