"""Finds the folder that vLLM loaded a model's weights from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.checkpoints import LOADERS, weights_in

# From a hub's name, a revision and a download directory, to the folder that vLLM has already filled.
Hub = Callable[[str, str | None, str | None], str]


def weights_of(model: Any, load: Any, hub: Hub, started: int, subfolder: str | None = None) -> str:
    """The fingerprint of what a server loaded after `started`. Raises OSError or ValueError."""
    if load.load_format == "dummy":
        return "dummy"
    if load.load_format not in LOADERS or model.model_weights:
        raise ValueError(f"they come from {model.model_weights or f'the {load.load_format} loader'}")
    local = Path(model.model).exists()
    place = model.model if local else hub(model.model, model.revision, load.download_dir)
    return weights_in(
        Path(place, subfolder or ""),
        load.load_format,
        model.hf_config,
        media=bool(model.multimodal_config),
        started=started if local else None,
    )
