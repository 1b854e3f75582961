"""The `vllm.general_plugins` entry point, with which the connector needs no `kv_connector_module_path`."""


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("KVFlowConnector", __package__, "KVFlowConnector")
