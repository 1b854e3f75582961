"""What an operator may tell the two back ends."""

import dataclasses
import json
import os
from typing import Self

from ...errors import InvalidArgumentError
from ..common.options import CommonOptions


@dataclasses.dataclass(frozen=True)
class HandoffOptions(CommonOptions):
    """SGLang has no flag for a transfer back end's own settings."""

    SOURCE = "KVFLOW_SGLANG_OPTIONS"
    HOST_VARIABLE = "SGLANG_HOST_IP"

    @classmethod
    def from_environment(cls) -> Self:
        try:
            given = json.loads(os.environ.get(cls.SOURCE, "").strip() or "{}")
        except ValueError as error:
            raise InvalidArgumentError(f"{cls.SOURCE} is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise InvalidArgumentError(f"{cls.SOURCE} must be a JSON object")
        return cls.parse(given)

    def __post_init__(self) -> None:
        if self.store:
            raise InvalidArgumentError("the store is a back end of HiCache, with options of its own")
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class StorageOptions(CommonOptions):
    SOURCE = "--hicache-storage-backend-extra-config"
    FOREIGN_KEYS = (
        *("backend_name", "module_path", "class_name", "interface_v1", "file_storage_path"),
        *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
        "hicache_storage_pass_prefix_keys",
    )
    HOST_VARIABLE = "SGLANG_HOST_IP"

    store: bool = True

    def __post_init__(self) -> None:
        if self.announce or not self.store:
            raise InvalidArgumentError(
                f"{'announce' if self.announce else 'store'} is no option of HiCache's"
            )
        super().__post_init__()
