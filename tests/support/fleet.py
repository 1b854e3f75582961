"""A registry in the test's process, nodes in processes of their own, and clients."""

import kvflow

from .waiting import eventually


async def join(side, capacity, options=None):
    side.store = await kvflow.Store(
        side.engine, namespace="model", capacity=capacity, **options or {}
    ).start()


class Fleet:
    def __init__(self, lab, stack):
        self.lab, self._stack = lab, stack
        self.registry = kvflow.Registry("127.0.0.1:0")

    @property
    def url(self):
        return self.registry.url

    async def node(self, capacity="32MiB", store=None, **options):
        """`store` has the store's other options, and `options` are its engine's."""
        child = await self.lab.far("node", **{"registry": self.url} | options)
        await child.run(join, capacity, store)
        return child

    async def client(self, capacity=0, store=None, **options):
        near = await self.lab.near("client", **{"registry": self.url} | options)
        made = kvflow.Store(near.engine, namespace="model", capacity=capacity, **store or {})
        return await self._stack.enter_async_context(made), near

    async def until_empty(self, node):
        await node.run(lambda side: eventually(lambda: side.store.stats()["used_nbytes"] == 0))
