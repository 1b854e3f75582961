"""The entry point by which vLLM knows the connector's name."""

import pkgutil
import sys
from types import SimpleNamespace

from .clients import declared_plugins


def test_installing_kvflow_registers_the_connectors_name_however_often_vllm_asks(monkeypatch):
    registered = {}

    def register_connector(name, module, attribute):
        if name in registered:
            raise ValueError(name)
        registered[name] = module, attribute

    factory = SimpleNamespace(KVConnectorFactory=SimpleNamespace(register_connector=register_connector))
    monkeypatch.setitem(sys.modules, "vllm.distributed.kv_transfer.kv_connector.factory", factory)
    register = pkgutil.resolve_name(declared_plugins()["kvflow"])
    register()
    register()
    assert registered == {"KVFlowConnector": ("kvflow.integrations.vllm", "KVFlowConnector")}
