"""A client's request, as the workers will get it."""

import contextlib
import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from .encoding import decode, encode
from .failures import ProxyError, bad_request
from .http.downstream import HOP_HEADERS, Downstream
from .protocols import Protocol

# Values stay as they were written, so what the proxy does not know passes through unchanged and unparsed.
Fields = dict[str, msgspec.Raw]

# These name hosts that a worker would dial, or join the request to another's.
_HANDOFF_FIELDS = frozenset(
    {"kv_transfer_params", "batch_kv_transfer_params", "ec_transfer_params", "disagg_prefill_dp_rank"}
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"}
)
# SGLang takes these in the place of the header.
_RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")
_ROUTING_FIELDS = _HANDOFF_FIELDS | {*_RANK_FIELDS, "vllm_xargs"}
_RANK_HEADER = b"x-data-parallel-rank"
_OWN_HEADERS = HOP_HEADERS | {
    *(b"accept-encoding", b"content-encoding", b"content-type"),
    *(b"authorization", b"x-api-key", b"x-request-id", _RANK_HEADER),
    # SGLang can be set to let these override the hand-off's fields.
    *(b"x-override-bootstrap-%b" % name for name in (b"host", b"port", b"room")),
    *(b"x-override-%b-dp-rank" % name for name in (b"routed", b"disagg-prefill")),
}
_LIST_OF_PROMPTS = re.compile(rb'\s*\[\s*["\[]')
_MAX_CLOSING_NBYTES = 64  # The quotes and brackets that end a prompt's JSON.
# A parsed field takes far more memory than its text.
_MAX_FIELDS = 1024


@dataclass(slots=True)
class Request:
    protocol: Protocol
    method: str
    target: str  # Without the prefix that a host application may have put in front.
    id: str
    fields: Fields
    nbytes: int
    passed_headers: bytes
    model: str | None
    rank: int | None  # The data-parallel rank that the client chose.
    prompt_ids: list[int] | None = None  # Of a chat, in place of what its messages would be rendered to.

    @property
    def headers(self) -> bytes:
        return b"%bX-Request-Id: %b\r\n" % (self.passed_headers, self.id.encode())

    @property
    def prompt(self) -> list[memoryview]:
        """Its JSON, after all else that a cache's keys depend on. A chat's next turn begins with the same."""
        if self.fields.keys().isdisjoint(self.protocol.prompt):
            return []
        names = "model", "cache_salt", *self.protocol.prompt
        *first, last = (memoryview(self.fields[name]) for name in names if name in self.fields)
        end = bytes(last[-_MAX_CLOSING_NBYTES:])
        return [*first, last[: len(last) - len(end) + len(end.rstrip(b'"]} \t\r\n'))]]

    def value(self, name: str) -> Any:
        return value_of(self.fields, name)

    def prompts(self, name: str, limit: int) -> list[msgspec.Raw]:
        """The field's prompts, if it is a list of them. A flat list of tokens is one prompt, and no list.

        Of more than `limit`, only the first `limit + 1` are read.
        """
        if name in self.fields and _LIST_OF_PROMPTS.match(self.fields[name]):
            first = value_of(self.fields, name, _first_items(limit + 1))
            return [prompt for prompt in msgspec.structs.astuple(first) if prompt is not None]
        return []

    def changed(self, **changes: object) -> "Request":
        fields = self.fields | {name: msgspec.Raw(encode(value)) for name, value in changes.items()}
        return replace(self, fields=fields)

    def body(self, **changes: object) -> bytes:
        return self._encode({**self.fields, **changes}) if self.nbytes else b""

    def prefill_body(self, handoff: object) -> bytes:
        fields: dict[str, object] = {**self.fields, **self.protocol.one_token, "kv_transfer_params": handoff}
        fields.pop("stream_options", None)
        fields.pop("return_token_ids", None)
        if "max_completion_tokens" in fields:
            fields["max_completion_tokens"] = 1
        return self._encode(fields)

    def _encode(self, fields: dict[str, object]) -> bytes:
        if self.prompt_ids:  # vLLM takes them among the hand-off's fields.
            handoff = parse_object(encode(fields.get("kv_transfer_params", {})))
            fields["kv_transfer_params"] = handoff | {"prompt_token_ids": self.prompt_ids}
        return encode(fields)


@functools.cache
def _first_items(count: int) -> type[msgspec.Struct]:
    """Decodes from an array, and skips the rest of it."""
    items = [(f"item_{index}", msgspec.Raw, None) for index in range(count)]
    return msgspec.defstruct("FirstItems", items, array_like=True)


def nbytes_in(fields: Fields) -> int:
    return sum(len(name.encode()) + len(value) for name, value in fields.items())


def parse_request(
    client: Downstream, protocol: Protocol, request_id: str, body: bytes | None, authorization: bytes
) -> Request:
    """`body` is None for a route that takes none."""
    fields = {} if body is None else parse_object(body)
    rank: object = client.headers.get(_RANK_HEADER)
    if not _ROUTING_FIELDS.isdisjoint(fields):
        ranks = (rank, *(value_of(fields, name) for name in _RANK_FIELDS))
        rank = next((each for each in ranks if each is not None), None)
        _drop_routing(fields)
    lines = [b"%b: %b\r\n" % line for line in client.lines if line[0] not in _OWN_HEADERS]
    model = value_of(fields, "model")
    return Request(
        protocol,
        "GET" if client.method == "HEAD" else client.method,
        with_query(client.path, client),
        request_id,
        fields,
        len(body or b""),
        b"%b%bContent-Type: application/json\r\n" % (b"".join(lines), authorization),
        model if model and isinstance(model, str) else None,
        None if rank is None else _rank_of(rank),
    )


def _rank_of(given: object) -> int:
    text = given.decode("latin-1") if isinstance(given, bytes) else str(given)
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise bad_request(f"a data-parallel rank is a whole number, not {text!r:.40}")
    return int(text)


def with_query(route: str, client: Downstream) -> str:
    return f"{route}?{client.query}" if client.query else route


def parse_object(body: bytes) -> Fields:
    try:
        if not body.isascii():
            body.decode()  # The values are skipped, and that checks only their syntax.
        fields: Fields = decode(body.removeprefix(b"\xef\xbb\xbf"), Fields)
    except ValueError as error:
        raise ProxyError(400, "invalid_json", f"the body is not a JSON object: {error}") from None
    if len(fields) > _MAX_FIELDS:
        raise bad_request(f"a body may have {_MAX_FIELDS:,} fields, not {len(fields):,}")
    return fields


def value_of(fields: Fields, name: str, schema: Any = Any) -> Any:
    try:
        return decode(fields[name], schema) if name in fields else None
    except ValueError as error:
        raise bad_request(f"{name!r} is not valid JSON: {error}") from None


def _drop_routing(fields: Fields) -> None:
    for name in (*_HANDOFF_FIELDS, *_RANK_FIELDS):
        fields.pop(name, None)
    if "vllm_xargs" in fields:  # vLLM looks for hand-off fields here too.
        with contextlib.suppress(ValueError):
            extra = decode(fields["vllm_xargs"], Fields)
            kept = {name: value for name, value in extra.items() if name not in _HANDOFF_FIELDS}
            fields["vllm_xargs"] = msgspec.Raw(encode(kept))
