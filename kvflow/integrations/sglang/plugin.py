"""The `sglang.srt.plugins` entry point, which adds `--disaggregation-transfer-backend kvflow`."""

import argparse
import enum
import functools
from collections.abc import Callable
from typing import Any

from ...errors import InvalidArgumentError
from .hooks import check_version, hook

NAME = "kvflow"
_UTILS = "sglang.srt.disaggregation.utils"


def register() -> None:
    try:
        check_version()
    except InvalidArgumentError as error:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--disaggregation-transfer-backend", dest="backend", nargs="?")
        if parser.parse_known_args()[0].backend == NAME:
            raise SystemExit(str(error)) from None  # SGLang only logs a plugin's exception.
        return
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices

    add_disagg_transfer_backend_choices([NAME])
    hook(f"{_UTILS}.TransferBackend._missing_", _member_named)
    hook(f"{_UTILS}.get_kv_class", _class_of)


def _member_named(original: Callable[[object], Any], value: object) -> Any:
    return _member() if value == NAME else original(value)


@functools.cache
def _member() -> enum.Enum:
    """The enum is closed. This is one of its kind that it does not list, so the enum stays as it was."""
    from sglang.srt.disaggregation.utils import TransferBackend

    member: enum.Enum = object.__new__(TransferBackend)
    member._name_, member._value_ = NAME.upper(), NAME
    return member


def _class_of(original: Callable[..., Any], transfer_backend: enum.Enum, class_type: enum.Enum) -> Any:
    if transfer_backend.value != NAME:
        return original(transfer_backend, class_type)
    from .backend import class_of

    return class_of(class_type.value)
