"""`kvflow.Group`, for the barrier workload."""

import kvflow


class Group(kvflow.Group):
    def __init__(self, rank: int, size: int, port: int) -> None:
        super().__init__(f"tcp://127.0.0.1:{port}", rank=rank, size=size)

    async def connect(self) -> None:
        await self.start()
