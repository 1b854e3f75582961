"""Makes kvflow's records a part of the engine's log."""

import logging

from ..._util.log import log


def follow(engine_logger: logging.Logger) -> None:
    """Take the level, handlers and format of that logger, also when the engine sets them again later.

    An engine that configures the root logger needs no call. Handlers or a level that an operator has given
    the logger `kvflow` stay in force.
    """
    if not log.handlers:
        log.parent = engine_logger
        log.setLevel(log.level)  # This makes loggers forget which levels they had found enabled.
