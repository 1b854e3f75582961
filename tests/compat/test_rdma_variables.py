"""Mooncake's variables for the RDMA network. `tests/native/` follows the options on to a queue pair."""

import pytest

import kvflow
from kvflow import RdmaOptions
from kvflow.compat.mooncake.engine import TransferEngine
from kvflow.compat.mooncake.store import MooncakeDistributedStore

VARIABLES = {"MC_MTU": "1024", "MC_IB_TC": " 106 ", "MC_IB_SL": "3", "MC_PKEY_INDEX": "60000"}
OPTIONS = {"mtu": 1024, "traffic_class": 106, "service_level": 3, "pkey_index": 60000}


def start_engine(master, protocol, devices):
    return TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", protocol, devices)


def start_store(master, protocol, devices):
    return MooncakeDistributedStore().setup("127.0.0.1", "P2PHANDSHAKE", 0, 0, protocol, devices, master)


@pytest.fixture
def started(monkeypatch):
    """The RDMA options of each engine that is started, and whether it may use RDMA."""
    seen, start = [], kvflow.Engine.start

    def recorded(engine, **options):
        seen.append((engine._settings.backend_options.get("rdma"), "rdma" in engine._settings.transports))
        return start(engine, **options)

    monkeypatch.setattr(kvflow.Engine, "start", recorded)
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    return seen


@pytest.mark.parametrize("start", [start_engine, start_store])
@pytest.mark.parametrize(
    ("gids", "gid_index"),
    [(("3", "1"), 3), (("", "1"), 1), (("", "-1"), None)],
    ids=["MC", "NCCL", "neither"],
)
def test_they_reach_the_engine_and_rdma_is_never_used_without_them(
    master, monkeypatch, caplog, started, start, gids, gid_index
):
    monkeypatch.setenv("MC_GID_INDEX", gids[0])
    monkeypatch.setenv("NCCL_IB_GID_INDEX", gids[1])
    assert start(master, "rdma", "absent_0") == 0
    tried = [RdmaOptions(devices=devices, gid_index=gid_index, **OPTIONS) for devices in ("absent_0", ())]
    assert started == [*((options._as_text(), True) for options in tried), (None, False)]
    assert "going without RDMA" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"), [("MC_MTU", "1500"), ("MC_IB_SL", "16"), ("MC_GID_INDEX", "auto")]
)
def test_a_bad_value_is_refused_by_name_unless_the_protocol_is_tcp(monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    assert start_engine(None, "ascend", "") == -1 and f"{name}: " in caplog.text
    assert start_engine(None, "tcp", "") == 0
