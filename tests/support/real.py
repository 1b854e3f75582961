"""Whether the device cases run on a real device, and on which."""

import os

# Set by `pytest --device`. In the environment, so that children see it.
REAL_DEVICE = "KVFLOW_TEST_DEVICE"


def is_real():
    return REAL_DEVICE in os.environ


def kind():
    """The kind of real device, such as "cuda". It is empty on the stand-ins."""
    return os.environ.get(REAL_DEVICE, "").partition(":")[0]


def device():
    """The number of the device under test."""
    return int(os.environ.get(REAL_DEVICE, ":0").partition(":")[2])
