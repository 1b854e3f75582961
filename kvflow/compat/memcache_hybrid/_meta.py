"""The meta service: a registry where the members find each other."""

import asyncio
import copy
import signal
import threading
from typing import ClassVar

from ...errors import KVFlowError
from ...registry import Registry
from .._endpoints import confined, endpoint_of
from .._failures import on_error
from ._config import MetaConfig, from_file, refuse_unsupported


class MetaService:
    _config: ClassVar[MetaConfig | None] = None

    @staticmethod
    @on_error("the meta service's setup", {KVFlowError: -1})
    def setup(config: MetaConfig) -> int:
        refuse_unsupported(config)
        MetaService._config = copy.copy(config)
        return 0

    @staticmethod
    @on_error("the meta service", {KVFlowError: -1})
    def main() -> int:
        """Serve until SIGTERM or SIGINT. Without `setup`, it reads MMC_META_CONFIG_PATH, if set."""
        config = MetaService._config or from_file(MetaConfig, "MMC_META_CONFIG_PATH") or MetaConfig()
        asyncio.run(_serve(config.meta_service_url))
        return 0


async def _serve(url: str) -> None:
    stopped = asyncio.Event()
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with Registry(confined(endpoint_of(url, default_port=None))):
        await stopped.wait()
