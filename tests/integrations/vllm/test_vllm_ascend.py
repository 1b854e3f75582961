"""The names by which the vLLM connector knows vllm-ascend, checked against its wheel's source."""

import re

import pytest
from support import wheels

from kvflow.integrations.vllm.options import VLLM_ASCEND_KEYS
from kvflow.integrations.vllm.refusals import KEEP_PREFILL_WEIGHTS

from .test_setup import managed_by

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def sources():
    root = wheels.vllm_ascend()
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}


def test_it_frees_the_weight_that_the_connector_looks_at_unless_the_advised_settings_are_made(sources):
    before, found, _ = sources["attention/mla_v1.py"].partition("self.fused_qkv_a_proj.weight = None")
    condition = before.rpartition("if (")[2]
    assert found and "is_kv_consumer" in condition
    keep, enable = re.findall(r'"(\w+)"', KEEP_PREFILL_WEIGHTS)
    assert f"and not ascend_config.{keep}\n" in condition and f"and self.{enable}\n" in condition
    assert all(f"    {name}: bool" in sources["ascend_config.py"] for name in (keep, enable))


@pytest.mark.parametrize("key", VLLM_ASCEND_KEYS)
def test_it_reads_the_recipes_keys_outside_its_own_connectors(sources, key):
    outside = (text for path, text in sources.items() if not path.startswith("distributed/"))
    assert any(re.search(rf'extra_config(\.get)?\("{key}"', text) for text in outside)


def test_each_of_its_ring_buffers_is_served(sources):
    names = re.findall(r"^class (\w+)\(CircularBufferManager\)", "\n".join(sources.values()), re.M)
    assert names and {managed_by(name)[0].kind for name in names} == {"ring"}


def test_its_schedulers_leave_it_to_vllms_own_to_end_a_refused_request(sources):
    overriding = [text for text in sources.values() if "def update_from_output(" in text]
    assert overriding and all("super().update_from_output(" in text for text in overriding)
