"""Why the connector ends a request with an error, in the words that its client is told."""

from typing import Literal, NamedTuple

KEEP_PREFILL_WEIGHTS = (
    'in --additional-config, set "mlapo_keep_prefill_weights": true, or "enable_mlapo": false on a release '
    "that lacks that option"
)


class Refusal(NamedTuple):
    status: Literal[400, 500, 503]
    message: str

    @property
    def retryable(self) -> bool:
        return self.status == 503


def not_handed_over() -> Refusal:
    return Refusal(
        400,
        "this decode worker cannot prefill, since vllm-ascend has freed the weights for that, and the prompt "
        "was not handed over. Send it through kvflow's proxy, without prompt logprobs, prompt embeddings or "
        f"beam search; or {KEEP_PREFILL_WEIGHTS}",
    )


def incompatible(cause: str) -> Refusal:
    return Refusal(500, f"kvflow cannot hand over KV between these servers until one is changed: {cause}")


def needs_new_prefill(cause: str) -> Refusal:
    """The proxy knows this error by its first words."""
    return Refusal(503, f"kvflow needs a new prefill for this request: {cause}")
