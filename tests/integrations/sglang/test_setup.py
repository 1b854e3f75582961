"""The entry point, on a version of SGLang that does not fit, and the options."""

import pkgutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvflow
from kvflow.integrations.sglang.options import HandoffOptions, StorageOptions

FLAG = "--disaggregation-transfer-backend"


@pytest.fixture
def register(monkeypatch):
    """Nothing else of this SGLang can be imported."""
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__="0.5.23"))
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    return pkgutil.resolve_name(project["entry-points"]["sglang.srt.plugins"]["kvflow"])


@pytest.mark.parametrize("arguments", [[FLAG, "kvflow"], [f"{FLAG}=kvflow", "--help"]])
def test_a_version_that_does_not_fit_stops_the_server_that_chose_kvflow(register, monkeypatch, arguments):
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", *arguments])
    with pytest.raises(SystemExit, match=r"fit SGLang 1\.0\.x, and this is 0\.5\.23"):
        register()


@pytest.mark.parametrize("arguments", [[], [FLAG], [FLAG, "nixl", "--served-model-name", "kvflow"]])
def test_it_leaves_any_other_server_alone(register, monkeypatch, capsys, caplog, arguments):
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", *arguments])
    register()
    assert capsys.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("transports=tcp", "is not JSON"),
        ('["tcp"]', "must be a JSON object"),
        ('{"ttl": 5}', "unknown option 'ttl'"),
        ('{"store": true, "registry": "tcp://host:1"}', "back end of HiCache"),
    ],
)
def test_a_wrong_option_names_the_variable(monkeypatch, text, cause):
    monkeypatch.setenv("KVFLOW_SGLANG_OPTIONS", text)
    with pytest.raises(kvflow.InvalidArgumentError, match=f"KVFLOW_SGLANG_OPTIONS.*{cause}"):
        HandoffOptions.from_environment()


def test_options_are_read_as_people_write_them(monkeypatch):
    monkeypatch.setenv("KVFLOW_SGLANG_OPTIONS", " ")
    assert HandoffOptions.from_environment() == HandoffOptions()
    monkeypatch.setenv("KVFLOW_SGLANG_OPTIONS", '{"transports": "local,tcp", "insecure": "yes"}')
    assert HandoffOptions.from_environment() == HandoffOptions(transports="local,tcp", insecure=True)


def test_hicaches_options_need_a_registry_and_leave_sglang_its_own():
    own = {"backend_name": "kvflow", "module_path": "m", "class_name": "C", "interface_v1": 1}
    assert StorageOptions.parse(own | {"registry": "tcp://host:1", "replicas": 2}).replicas == 2
    with pytest.raises(kvflow.InvalidArgumentError, match=r"extra-config.*needs a registry"):
        StorageOptions.parse(own)
