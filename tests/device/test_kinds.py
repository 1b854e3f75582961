"""Python asks a device's own kind for its stream and its format."""

import types

import pytest

import kvflow
from kvflow.engine.ordering import record_events
from kvflow.memory import ascend
from kvflow.memory.devices import ACCELERATORS, HOST, Device
from kvflow.memory.tensors import tensor_of


@pytest.fixture
def asked(monkeypatch):
    """What is asked of a second kind of device, "xpu". Asking Ascend anything is an error."""
    calls = []
    other = types.SimpleNamespace(
        stream_handle=lambda index, stream: calls.append((index, stream)),
        opaque_blocks=lambda tensor, dtype: calls.append(dtype.name),
    )
    monkeypatch.setitem(ACCELERATORS, "xpu", other)
    monkeypatch.delattr(ascend, "stream_handle")
    monkeypatch.delattr(ascend, "opaque_blocks")
    return calls


def test_each_device_is_asked_for_its_own_stream(asked):
    record_events([HOST, Device("xpu", 1), Device("xpu", 0)], 0)
    assert asked == [(1, 0), (0, None)]


def test_a_stream_of_another_kind_with_the_same_index_is_refused(asked, torch):
    stream = types.SimpleNamespace(device=torch.device("cuda:0"))
    with pytest.raises(kvflow.InvalidArgumentError, match="on cuda:0, but the memory is on xpu:0"):
        record_events([Device("xpu", 0)], stream)


def test_a_tensors_format_is_asked_of_its_own_kind(asked, torch):
    class OnAnother(torch.Tensor):
        device = torch.device("xpu:3")

    assert tensor_of(torch.zeros(4).as_subclass(OnAnother)).device == Device("xpu", 3)
    assert asked == ["float32"]
