"""Like the originals, a layer's engine closes with the object that a program holds, and at exit."""

import threading
import weakref
from collections.abc import Callable

from ..blocking import Engine
from ..errors import InvalidArgumentError


def close_with(owner: object, engine: Engine) -> Callable[[], None]:
    """Gives a way to close it sooner."""
    return weakref.finalize(owner, _close, engine)


def _close(engine: Engine) -> None:
    try:
        engine.close()
    except InvalidArgumentError:  # The last reference went on the engine's own thread.
        threading.Thread(target=engine.close, name="kvflow-close").start()
