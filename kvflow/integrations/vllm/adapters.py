"""Names a request's LoRA adapter by its weights, since one name or path may mean several."""

import math
from pathlib import Path
from typing import Any

from ..._util.log import log
from ..common.checkpoints import Hub
from ..common.fingerprints import fingerprint, last_change
from ..common.identity import digest_of

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM takes the first.
_FIELDS = ("lora_dtype", "target_modules", "enable_embedding_modules", "enable_tower_connector_lora")


class Adapters:
    """vLLM does not tell a connector when it loads an adapter, or loads it again.

    So files stand for what is in memory only if they have not changed since `started`, a `time.time_ns()`.
    """

    def __init__(self, lora_config: Any, hub: Hub, started: int, *, immutable: bool) -> None:
        self._settings = digest_of([getattr(lora_config, name, None) for name in _FIELDS])
        self._hub = hub
        self._started = math.inf if immutable else started
        self._known: dict[str, tuple[int, str]] = {}  # By path: its last change, and its fingerprint.
        # vLLM's prefix cache keeps the KV of a path's earlier weights, so such a path is never shared again.
        self._unshared_paths: set[str] = set()

    def identity(self, adapter: Any) -> str | None:
        """It is empty for no adapter, and None for one whose KV must stay on this server."""
        if adapter is None:
            return ""
        if (path := adapter.lora_path) in self._unshared_paths:
            return None
        try:
            weights = self._weights(path)
        except (OSError, ValueError) as error:
            self._unshared_paths.add(path)
            log.warning("Requests for adapter %r are computed here: %s", adapter.lora_name, error)
            return None
        return ascii(
            (adapter.lora_name, weights, getattr(adapter, "is_3d_lora_weight", False), self._settings)
        )

    def _weights(self, path: str) -> str:
        folder = Path(path).expanduser()
        if not folder.is_absolute() and not folder.exists():
            folder = Path(self._hub(path, None, None))
        weights = next((folder / name for name in _WEIGHTS if (folder / name).exists()), folder / _WEIGHTS[0])
        files = [weights, folder / "adapter_config.json"]
        if (changed := last_change(files)) > self._started:
            raise ValueError(
                f"{folder} was written after the server started, so it may not hold what was loaded; "
                'restart, or set "immutable_adapters": true if no path is ever given other weights'
            )
        if path not in self._known:
            self._known[path] = changed, fingerprint(files)
        if changed > self._known[path][0]:
            raise ValueError(f"{folder} has been written again; load new weights from a new path")
        return self._known[path][1]
