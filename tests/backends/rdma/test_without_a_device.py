"""A machine with no RDMA uses the next transport, or says what is missing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import any_transport

import kvflow

PROGRAM = """
import kvflow
from kvflow.blocking import Engine
with Engine(listen="127.0.0.1:0") as one, Engine(transports=["rdma", "tcp"]) as other:
    print(other.link(one.address).transport)
try:
    Engine(transports=["rdma"]).start()
except kvflow.DeviceError as error:
    print(error)
"""


def run(**environment):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_without_libibverbs(tmp_path):
    (tmp_path / "libibverbs.so.1").touch()  # hides the real one
    transport, error = run(LD_LIBRARY_PATH=f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"))
    assert transport == "tcp" and "libibverbs is missing" in error and "install rdma-core" in error


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this machine has an RDMA device")
def test_without_a_device():
    transport, error = run()
    assert transport == "tcp" and ("there is no RDMA device" in error or "libibverbs is missing" in error)


@any_transport
async def test_options_for_a_device_that_is_not_there_stop_the_start(lab):
    with pytest.raises(kvflow.DeviceError, match="starting the rdma transport"):
        await lab.near(rdma=kvflow.RdmaOptions(devices="absent0"))


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 5},
        {"devices": [""]},
        {"gid_index": -1},
        {"gid_index": {"mlx5_0": 256}},
        {"gid_index": {"mlx5_0": None}},
        {"gid_index": {3: 3}},
        {"queue_pairs": 0},
        {"retry_timeout": 0},
        {"retry_timeout": "1"},
        {"retry_timeout": float("inf")},
        {"mtu": 1500},
        {"traffic_class": 256},
        {"service_level": "3"},
        {"pkey_index": 1 << 16},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(kvflow.InvalidArgumentError, match=next(iter(options))):
        kvflow.RdmaOptions(**options)
