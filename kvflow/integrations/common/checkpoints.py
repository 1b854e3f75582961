"""Finds the files that an engine loaded a model's weights from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .fingerprints import fingerprint, last_change

# From a hub's name, a revision and a download directory, to the folder that the engine has already filled.
Hub = Callable[[str, str | None, str | None], str]

_SAFETENSORS, _CONSOLIDATED = "*.safetensors", "consolidated*.safetensors"
_INDEX = "model.safetensors.index.json"
_INDEXED = (_INDEX, _SAFETENSORS)
# A loader takes the first that it finds. The other loaders may get their weights from anywhere.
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
# GPTQ's and AWQ's. They are not downloaded if config.json describes the quantization.
_REPEATS_OF_CONFIG = ("quantize_config.json", "quant_config.json")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint(NamedTuple):
    """Where an engine was told to find a model."""

    name: str  # A folder, or a hub's name.
    config: Any  # transformers'.
    loader: str = "auto"
    revision: str | None = None
    download_dir: str | None = None
    subfolder: str | None = None
    remote: str | None = None  # The weights' URL, if they are not beside the configuration.
    media: bool = False

    def weights(self, hub: Hub, started: int) -> str:
        """The fingerprint of what was loaded after `started`. Raises OSError or ValueError."""
        if self.loader == "dummy":
            return "dummy"
        if self.loader not in _SOURCES or self.remote:
            raise ValueError(f"they come from {self.remote or f'the {self.loader} loader'}")
        local = Path(self.name).exists()
        root = self.name if local else hub(self.name, self.revision, self.download_dir)
        folder = Path(root, self.subfolder or "")
        unread = _REPEATS_OF_CONFIG if getattr(self.config, "quantization_config", None) else ()
        files = _weight_files(folder, _SOURCES[self.loader])
        files += (file for file in folder.glob("*quant*.json") if file.name not in unread)
        files += folder.glob("adapter_config.json")  # It has the scale of a LoRA adapter.
        if self.media:  # The hash of an image leaves out how it is scaled and normalised.
            files += folder.glob("*processor_config.json")
        found = fingerprint(files)
        # A hub's snapshot never changes, and may have been downloaded a moment ago.
        if local and last_change(files) > started:
            raise ValueError(
                f"{folder} has changed since the server started, so it may not hold what was loaded"
            )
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
