"""The `vllm.general_plugins` entry point, with which the connector needs no `kv_connector_module_path`."""

import contextlib


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # The name may be taken: vLLM may load a plug-in twice, and a user may have registered it already.
    with contextlib.suppress(ValueError):
        KVConnectorFactory.register_connector("KVFlowConnector", __package__, "KVFlowConnector")
