"""Names the model whose KV a server holds. Servers exchange KV only if the names are equal."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from ...errors import InvalidArgumentError
from .checkpoints import Hub, weights_of
from .configuration import started_at
from .options import Options

_MODEL_FIELDS = ("hf_config", "dtype", "quantization", "quantization_config", "model_class_overrides")
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")
# What transformers and vLLM note in a model's configuration, beside the keys that begin with "_".
_NOTES = {"transformers_version", "name_or_path", "max_model_len"}


class Identity(NamedTuple):
    weights: str
    settings: str

    def __str__(self) -> str:
        return f"{self.weights}, {self.settings}"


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


def digest_of(settings: object) -> str:
    """The same in every process, and whatever the order of a mapping's keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(_plain(settings), sort_keys=True).encode())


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


def _plain(value: Any) -> object:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        items = ((str(key), each) for key, each in value.items())
        return {key: _plain(each) for key, each in items if not key.startswith("_") and key not in _NOTES}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | None) else str(value)
