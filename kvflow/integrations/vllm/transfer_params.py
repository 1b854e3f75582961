"""The `kv_transfer_params` that prefill answers with, and decode is given."""

import secrets
from typing import Any, NamedTuple, Self

from ..._util.log import log


def prompt_name(digest: str, handoff_tokens: int) -> str:
    return f"{digest}{handoff_tokens:08x}"


def offer_key(prompt: str) -> str:
    """It begins with the prompt's name, so that edited params cannot give its blocks to another prompt."""
    return prompt + secrets.token_hex(12)


def is_foreign(request: Any) -> bool:
    """Whether it comes with a hand-off that is meant for another connector."""
    params = request.kv_transfer_params
    return (
        isinstance(params, dict) and bool(params.get("do_remote_prefill")) and "kvflow_tickets" not in params
    )


class TransferParams(NamedTuple):
    tickets: list[str]  # One for each of prefill's workers.
    prompt: str  # Its `prompt_name`.
    block_sizes: list[int]  # One for each group.

    def is_for(self, digest: str) -> bool:
        keys = (ticket.partition("/")[2] for ticket in self.tickets)
        return self.prompt.startswith(digest) and all(key.startswith(self.prompt) for key in keys)

    def encode(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "kvflow_tickets": self.tickets,
            "kvflow_prompt": self.prompt,
            "kvflow_block_sizes": self.block_sizes,
        }

    @classmethod
    def of(cls, request: Any) -> Self | None:
        """Anyone who reaches the server can write these fields, so a bad one must not stop its engine."""
        match request.kv_transfer_params:
            case {
                "do_remote_prefill": True,
                "kvflow_tickets": [_, *_] as tickets,
                "kvflow_prompt": str(prompt),
                "kvflow_block_sizes": [*sizes],
            } if all(isinstance(ticket, str) for ticket in tickets) and all(map(_is_size, sizes)):
                return cls(list(tickets), prompt, [int(size) for size in sizes])
            case {"do_remote_prefill": True}:
                log.warning("Request %r has no valid kvflow tickets, so it loads nothing", request.request_id)
        return None


def _is_size(value: object) -> bool:
    # A float, if it came through a protobuf Struct.
    return isinstance(value, int | float) and 1 <= value < 1 << 31
