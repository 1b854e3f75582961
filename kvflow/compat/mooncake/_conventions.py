"""Mooncake Store's codes, and its options for a put."""

import enum
import math
from dataclasses import dataclass, field

from ...errors import ClosedError, InvalidArgumentError, KVFlowError
from ...store.catalogue import OutOfTouchError, PutOptions
from .._absent import refuse
from .._failures import Codes
from .._objects import Conventions, not_followed

ERRORS: Codes[int] = {
    KVFlowError: -800,
    InvalidArgumentError: -600,
    ClosedError: -600,
    OutOfTouchError: -900,
}
CONVENTIONS = Conventions(
    errors=ERRORS,
    full=-200,
    missing=-704,
    not_loaded=-704,
    wrong_size=-600,
    leased=-706,
    takes_smaller=True,
    stores_empty=False,
)


class SoftPinAction(enum.IntEnum):
    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


class ObjectDataType(enum.IntEnum):
    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


@dataclass(slots=True)
class ReplicateConfig:
    """It has no `group_ids`: programs look for that field to learn whether groups are supported."""

    replica_num: int = 1
    with_hard_pin: bool = False
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    soft_pin_ttl_ms: int | None = None
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    prefer_alloc_in_same_node: bool = False
    data_type: ObjectDataType = ObjectDataType.UNKNOWN
    dfs_replica_num: int = 0
    nof_replica_num: int = 0
    preferred_nof_segments: list[str] = field(default_factory=list)


def put_options(config: ReplicateConfig | None, *, replace: bool = False) -> PutOptions:
    if config is None:
        return PutOptions(replace=replace)
    if config.dfs_replica_num or config.nof_replica_num:
        refuse("dfs_replica_num and nof_replica_num", "values are held only by members")
    if config.prefer_alloc_in_same_node:
        not_followed(
            "prefer_alloc_in_same_node", "a key's hash decides its node; preferred_segment is followed"
        )
    if config.soft_pin_action == SoftPinAction.ENABLE:
        not_followed("a soft pin", "the least recently used value goes first; with_hard_pin is followed")
    preferred = [config.preferred_segment] if config.preferred_segment else config.preferred_segments
    return PutOptions(config.replica_num, math.inf if config.with_hard_pin else 0, replace, tuple(preferred))
