"""Names the KV that a request's tokens give, the same in every server."""

from typing import Any

from ...store import block_keys


def shareable(request: Any) -> bool:
    """Whether its tokens are fixed, and say all about its KV."""
    return request.prompt_embeds is None and not request.resumable


def wants_every_position(request: Any) -> bool:
    """Whether it must compute its whole prompt itself, as for the prompt's logprobs."""
    return any(
        getattr(request, flag, False) for flag in ("skip_reading_external_kv", "skip_reading_prefix_cache")
    )


def prefix_keys(request: Any, adapter: str, tokens: int, block_size: int) -> list[bytes]:
    """A key for each whole block of its first `tokens`. `adapter` is the identity of its adapter."""
    media = [
        (item.identifier, item.mm_position.offset, item.mm_position.length) for item in request.mm_features
    ]
    salt = ascii((request.cache_salt, adapter, media))
    return block_keys(request.all_token_ids[:tokens], block_size, salt=salt)


def digest(request: Any, adapter: str, tokens: int) -> str:
    return prefix_keys(request, adapter, tokens, tokens)[0].hex()


def drop_last_token(request: Any) -> None:
    """Shorten a new request's prompt."""
    request.prompt_token_ids = request.prompt_token_ids[:-1]
    request.num_prompt_tokens -= 1
    del request._all_token_ids[-1:]
    request.block_hashes.clear()
    request.update_block_hashes()
