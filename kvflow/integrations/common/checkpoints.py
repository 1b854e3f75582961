"""Finds the files that an engine loaded a model's weights from."""

from pathlib import Path
from typing import Any

import msgspec

from .fingerprints import fingerprint, last_change

_SAFETENSORS, _CONSOLIDATED = "*.safetensors", "consolidated*.safetensors"
_INDEX = "model.safetensors.index.json"
_INDEXED = (_INDEX, _SAFETENSORS)
# A loader takes the first that it finds. The other loaders may get their weights from anywhere.
LOADERS = {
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
# GPTQ's and AWQ's. They are not downloaded if config.json describes the quantization.
_REPEATS_OF_CONFIG = ("quantize_config.json", "quant_config.json")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weights_in(folder: Path, loader: str, config: Any, *, media: bool, started: int | None) -> str:
    """The fingerprint of what `loader` read there for transformers' `config`. Raises OSError or ValueError.

    The files must be older than `started`, a `time.time_ns()`. That is None for a hub's snapshot, which
    never changes, and may have been downloaded a moment ago.
    """
    unread = _REPEATS_OF_CONFIG if getattr(config, "quantization_config", None) else ()
    files = _weight_files(folder, LOADERS[loader])
    files += (file for file in folder.glob("*quant*.json") if file.name not in unread)
    if media:  # The hash of an image leaves out how it is scaled and normalised.
        files += folder.glob("*processor_config.json")
    found = fingerprint(files)
    if started is not None and last_change(files) > started:
        raise ValueError(f"{folder} has changed since the server started, so it may not hold what was loaded")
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
