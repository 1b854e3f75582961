"""Names the KV that a request's tokens give, the same in every server."""

from array import array
from typing import Any, NamedTuple, Self

from ...store import block_keys


def shareable(request: Any) -> bool:
    """Whether its tokens are fixed, and say all about its KV."""
    return request.prompt_embeds is None and not request.resumable


def wants_every_position(request: Any) -> bool:
    """Whether it must compute its whole prompt itself, as for the prompt's logprobs."""
    return any(
        getattr(request, flag, False) for flag in ("skip_reading_external_kv", "skip_reading_prefix_cache")
    )


class Tokens(NamedTuple):
    """A copy of a request's tokens so far, which any thread may read, and whatever else changes their KV."""

    ids: "array[int]"
    salt: str

    @classmethod
    def of(cls, request: Any, adapter: str) -> Self:
        """`adapter` is the identity of its adapter."""
        media = [
            (item.identifier, item.mm_position.offset, item.mm_position.length)
            for item in request.mm_features
        ]
        ids = request._all_token_ids  # An array since vLLM 0.35, which is copied with no loop.
        return cls(array(getattr(ids, "typecode", "q"), ids), ascii((request.cache_salt, adapter, media)))

    def keys(self, blocks: int, block_size: int, lookahead: int = 0) -> list[bytes]:
        """A key for each of the first `blocks`, which also covers the `lookahead` tokens after its block."""
        salt = self.salt + "".join(f" {token}" for token in self.ids[:lookahead])
        return block_keys(self.ids[lookahead : lookahead + blocks * block_size], block_size, salt=salt)

    def digest(self) -> str:
        """Of all of them, since a draft's KV depends on later tokens."""
        return self.keys(1, len(self.ids))[0].hex()


def drop_last_tokens(request: Any, count: int) -> None:
    """Shorten a new request's prompt."""
    request.prompt_token_ids = request.prompt_token_ids[:-count]
    request.num_prompt_tokens -= count
    del request._all_token_ids[-count:]
    request.block_hashes.clear()
    request.update_block_hashes()
