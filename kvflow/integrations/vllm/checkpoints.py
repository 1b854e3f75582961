"""Finds the files that vLLM loaded a model's weights from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from .fingerprints import fingerprint, last_change

# From a hub's name, a revision and a download directory, to the folder that vLLM has already filled.
Hub = Callable[[str, str | None, str | None], str]

_SAFETENSORS, _CONSOLIDATED = "*.safetensors", "consolidated*.safetensors"
_INDEX = "model.safetensors.index.json"
_INDEXED = (_INDEX, _SAFETENSORS)
# vLLM takes the first that it finds. The other loaders may get their weights from anywhere.
_SOURCES = {
    "auto": (_CONSOLIDATED, *_INDEXED, "*.bin", "*.pt"),
    "hf": (*_INDEXED, "*.bin", "*.pt"),
    "bitsandbytes": (*_INDEXED, "*.bin", "*.pt"),
    "mistral": (_CONSOLIDATED,),
    "pt": ("*.pt",),
    "safetensors": _INDEXED,
    "fastsafetensors": _INDEXED,
    "instanttensor": _INDEXED,
    "runai_streamer": (_SAFETENSORS,),
    "runai_streamer_sharded": (_SAFETENSORS,),
    "sharded_state": (_SAFETENSORS,),
}
_TRAINING_STATE = {"training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"}
# GPTQ's and AWQ's. vLLM does not download them if config.json describes the quantization.
_REPEATS_OF_CONFIG = ("quantize_config.json", "quant_config.json")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weights_of(model: Any, load: Any, hub: Hub, started: int, subfolder: str | None = None) -> str:
    """The fingerprint of what a server loaded after `started`. Raises OSError or ValueError."""
    if load.load_format == "dummy":
        return "dummy"
    if load.load_format not in _SOURCES or model.model_weights:
        raise ValueError(f"they come from {model.model_weights or f'the {load.load_format} loader'}")
    local = Path(model.model).exists()
    place = Path(
        model.model if local else hub(model.model, model.revision, load.download_dir), subfolder or ""
    )
    unread = _REPEATS_OF_CONFIG if getattr(model.hf_config, "quantization_config", None) else ()
    files = _weight_files(place, _SOURCES[load.load_format])
    files += (file for file in place.glob("*quant*.json") if file.name not in unread)
    if model.multimodal_config:  # The hash of an image leaves out how it is scaled and normalised.
        files += place.glob("*processor_config.json")
    found = fingerprint(files)
    # A hub's snapshot never changes, and may have been downloaded a moment ago.
    if local and last_change(files) > started:
        raise ValueError(f"{place} has changed since the server started, so it may not hold what was loaded")
    return found


def _weight_files(folder: Path, sources: tuple[str, ...]) -> list[Path]:
    for source in sources:
        files = [file for file in folder.glob(source) if file.name not in _TRAINING_STATE]
        if files and source == _INDEX:
            listed = set(msgspec.json.decode(files[0].read_bytes(), type=_Index).weight_map.values())
            files = [folder / name for name in listed if (folder / name).exists()]
        if files:
            return files
    raise ValueError(f"{folder} has no file of weights")
