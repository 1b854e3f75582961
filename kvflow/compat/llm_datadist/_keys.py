"""The three ways to name a cache of another cluster."""

from dataclasses import dataclass

from ._checks import INT64, UINT32, UINT64, integer, require

NO_ID = 2**64 - 1

# What the cluster that holds a cache looks a key up by: a kind, and two numbers.
KeyId = tuple[str, int, int]


@dataclass(init=False, unsafe_hash=True)
class _Key:
    cluster_id: int

    def __init__(self, cluster_id: int | None, alias: int | None) -> None:
        require((cluster_id is None) != (alias is None), "give one of cluster_id and prompt_cluster_id")
        self.cluster_id = integer(alias if cluster_id is None else cluster_id, "cluster_id", UINT64)

    @property
    def prompt_cluster_id(self) -> int:
        return self.cluster_id


@dataclass(init=False, unsafe_hash=True)
class BlocksCacheKey(_Key):
    """A paged cache."""

    model_id: int

    def __init__(
        self, cluster_id: int | None = None, model_id: int = 0, *, prompt_cluster_id: int | None = None
    ) -> None:
        super().__init__(cluster_id, prompt_cluster_id)
        self.model_id = integer(model_id, "model_id", UINT64)

    @property
    def _id(self) -> KeyId:
        return "blocks", 0, self.model_id


@dataclass(init=False, unsafe_hash=True)
class CacheKey(_Key):
    """The row of a contiguous cache that holds a request, or a prefix."""

    req_id: int
    model_id: int
    prefix_id: int

    def __init__(
        self,
        cluster_id: int | None = None,
        req_id: int | None = None,
        model_id: int = 0,
        prefix_id: int = NO_ID,
        *,
        prompt_cluster_id: int | None = None,
    ) -> None:
        super().__init__(cluster_id, prompt_cluster_id)
        require(req_id is not None, "a CacheKey needs a req_id")
        self.req_id = integer(req_id, "req_id", UINT64)
        self.model_id = integer(model_id, "model_id", UINT64)
        self.prefix_id = integer(prefix_id, "prefix_id", UINT64)

    @property
    def _id(self) -> KeyId:
        if self.prefix_id != NO_ID:
            return "prefix", self.prefix_id, self.model_id
        return "request", self.req_id, self.model_id

    @property
    def _ids_set(self) -> int:
        """How many of its two ids are set. With none, it marks an empty row."""
        return (self.req_id != NO_ID) + (self.prefix_id != NO_ID)


@dataclass(init=False, unsafe_hash=True)
class CacheKeyByIdAndIndex(_Key):
    """A row of the cache that has this id in its own cluster."""

    cache_id: int
    batch_index: int

    def __init__(self, cluster_id: int, cache_id: int, batch_index: int = 0) -> None:
        super().__init__(integer(cluster_id, "cluster_id", UINT64), None)
        self.cache_id = integer(cache_id, "cache_id", INT64)
        self.batch_index = integer(batch_index, "batch_index", UINT32)

    @property
    def _id(self) -> KeyId:
        return "row", self.cache_id, self.batch_index


Key = BlocksCacheKey | CacheKey | CacheKeyByIdAndIndex
