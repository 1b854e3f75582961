"""Names the model whose KV a server holds. Servers exchange KV only if the names are equal."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from ...errors import InvalidArgumentError
from .checkpoints import Checkpoint, Hub

# What transformers and engines note in a model's configuration, beside the keys that begin with "_".
_NOTES = {"transformers_version", "name_or_path", "max_model_len"}


class Identity(NamedTuple):
    weights: str
    settings: str

    def __str__(self) -> str:
        return f"{self.weights}, {self.settings}"


def weights_of(model: Checkpoint, draft: Checkpoint | None, hub: Hub, started: int, options: str) -> str:
    """Name what a server has loaded since `started`, a `time.time_ns()`.

    `options` says where an operator can name it instead.
    """
    try:
        named = f"weights {model.weights(hub, started)}"
        return (
            f"{named}, draft {draft.weights(hub, started)}" if draft and draft.name != model.name else named
        )
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"kvflow cannot tell these weights from another model's: {error}; name them with "
            f'"model_id" in {options}, and give other weights another name'
        ) from error


def digest_of(settings: object) -> str:
    """The same in every process, and whatever the order of a mapping's keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(_plain(settings), sort_keys=True).encode())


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
