"""A member's copy of the entries under one prefix."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from .entries import unpack_value

# Entries under one prefix, by the rest of their key.
View = Mapping[str, Any]


class CachedView:
    """Takes whole keys with packed values, and shows its watchers the rest of each key with its value."""

    def __init__(self, prefix: str, lease: float) -> None:
        self.prefix = prefix
        self.loaded = False
        self.watchers: dict[object, Callable[[View], None]] = {}
        self._lease = lease
        self._packed: dict[str, bytes] = {}
        self._values: dict[str, Any] = {}
        self._missing: set[str] = set()
        self._grace: asyncio.TimerHandle | None = None

    def load(self, entries: Mapping[str, bytes]) -> None:
        """Take a full listing. Entries that it lacks stay for a lease, while their members reconnect."""
        self.pause_expiry()
        self._missing = self._packed.keys() - entries.keys()
        if self._missing:
            self._grace = asyncio.get_running_loop().call_later(self._lease, self._drop_missing)
        first, self.loaded = not self.loaded, True
        if self._apply(entries) or first:
            self._notify_all()

    def update(self, changes: Mapping[str, bytes | None]) -> None:
        """None deletes. Changes that come before the first listing are in it too."""
        self._missing.difference_update(changes)
        if self.loaded and self._apply(changes):
            self._notify_all()

    def pause_expiry(self) -> None:
        """Drop nothing until the next listing."""
        if self._grace:
            self._grace.cancel()
            self._grace = None

    def notify(self, changed: Callable[[View], None]) -> None:
        try:
            changed(dict(self._values))
        except Exception as error:
            context = {"message": f"a watcher of the registry's {self.prefix!r} failed", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)

    def _drop_missing(self) -> None:
        self.update(dict.fromkeys(self._missing))

    def _apply(self, changes: Mapping[str, bytes | None]) -> bool:
        news = {key: packed for key, packed in changes.items() if self._packed.get(key) != packed}
        for key, packed in news.items():
            rest = key.removeprefix(self.prefix)
            if packed is None:
                del self._packed[key]
                self._values.pop(rest, None)
                continue
            self._packed[key] = packed
            try:
                self._values[rest] = unpack_value(packed)
            except (TypeError, ValueError):  # Other programs may write to the same etcd.
                self._values.pop(rest, None)
        return bool(news)

    def _notify_all(self) -> None:
        for token, changed in list(self.watchers.items()):
            if token in self.watchers:
                self.notify(changed)
