"""memcache's codes, its directions of copy, and its rules for keys."""

import enum

from ...errors import ClosedError, InvalidArgumentError, KVFlowError
from ...store.catalogue import OutOfTouchError
from .._failures import Codes
from .._objects import Conventions, Keys, names_of

ERROR, INVALID = -1, -3000
ERRORS: Codes[int] = {
    KVFlowError: ERROR,
    InvalidArgumentError: INVALID,
    ClosedError: -3019,
    OutOfTouchError: -3017,
}
CONVENTIONS = Conventions(
    errors=ERRORS,
    full=-3013,
    missing=-3102,
    not_loaded=ERROR,
    wrong_size=ERROR,
    leased=-3104,
    takes_smaller=False,
    stores_empty=True,
)
_MAX_KEYS, _MAX_KEY_NBYTES = 16384, 256


class BmCopyType(enum.IntEnum):
    L2G = 0
    G2L = 1
    G2H = 2
    H2G = 3
    AUTO = 9


L2G, G2L, G2H, H2G, AUTO = BmCopyType
# Where memory lies is found from its address, so only the direction counts.
PUTS, GETS = (L2G, H2G, AUTO), (G2L, G2H, AUTO)


def checked_names(keys: Keys) -> list[bytes]:
    if len(keys) > _MAX_KEYS:
        raise InvalidArgumentError(f"a call takes at most {_MAX_KEYS:,} keys")
    names = names_of(keys)
    if not all(0 < len(name) <= _MAX_KEY_NBYTES for name in names):
        raise InvalidArgumentError(f"a key has 1 to {_MAX_KEY_NBYTES} bytes")
    return names
