"""A client's request, as the workers will get it."""

import contextlib
import functools
import re
import secrets
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from aiohttp import web

from .encoding import decode, encode
from .failures import ProxyError, bad_request
from .upstream import HOP_HEADERS

# Values stay as they were written, so what the proxy does not know passes through unchanged and unparsed.
Fields = dict[str, msgspec.Raw]

# These name hosts that a worker would dial, or join the request to another's.
_HANDOFF_FIELDS = frozenset(
    {"kv_transfer_params", "batch_kv_transfer_params", "ec_transfer_params", "disagg_prefill_dp_rank"}
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"}
)
_OWN_HEADERS = HOP_HEADERS | {
    "accept-encoding",
    "authorization",
    "content-encoding",
    "content-type",
    "x-data-parallel-rank",
    "x-request-id",
}
_LIST_OF_PROMPTS = re.compile(rb'\s*\[\s*["\[]')
_PLAIN_ID = re.compile(r"[!-~]{1,200}")
# A parsed field takes far more memory than its text.
_MAX_FIELDS = 1024
# A request adds 1 to a worker's load, and 1 more for each of these in its body: about 4,000 tokens.
_NBYTES_PER_WEIGHT = 16 << 10


@dataclass(slots=True)
class CompletionRequest:
    http: web.Request
    route: str  # Without the prefix that a host application may have put in front.
    id: str
    fields: Fields
    weight: float
    passed_headers: bytes
    prompt_ids: list[int] | None = None  # Of a chat, in place of what its messages would be rendered to.

    @property
    def target(self) -> str:
        return with_query(self.route, self.http)

    @property
    def headers(self) -> bytes:
        return b"%bX-Request-Id: %b\r\n" % (self.passed_headers, self.id.encode())

    @property
    def prompt(self) -> memoryview:
        for name in ("messages", "prompt", "text", "input_ids"):
            if name in self.fields:
                return memoryview(self.fields[name])
        return memoryview(b"")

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

    def changed(self, **changes: object) -> "CompletionRequest":
        fields = self.fields | {name: msgspec.Raw(encode(value)) for name, value in changes.items()}
        return replace(self, fields=fields)

    def body(self, **changes: object) -> bytes:
        return self._encode({**self.fields, **changes})

    def prefill_body(self, handoff: object) -> bytes:
        """Ask for one token. `min_tokens` makes it end on length, as some connectors require."""
        fields: dict[str, object] = {**self.fields, "stream": False, "max_tokens": 1, "min_tokens": 1}
        fields.pop("stream_options", None)
        fields.pop("return_token_ids", None)
        if "max_completion_tokens" in fields:
            fields["max_completion_tokens"] = 1
        fields["kv_transfer_params"] = handoff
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


def parse_request(request: web.Request, route: str, body: bytes, authorization: bytes) -> CompletionRequest:
    fields = parse_object(body)
    _drop_handoff(fields)
    lines = [
        b"%b: %b\r\n" % (name, value)
        for name, value in request.raw_headers
        if name.decode("latin-1").lower() not in _OWN_HEADERS
    ]
    headers = b"".join(lines) + authorization + b"Content-Type: application/json\r\n"
    given = request.headers.get("X-Request-Id", "")
    request_id = given if _PLAIN_ID.fullmatch(given) else new_id()
    return CompletionRequest(request, route, request_id, fields, 1 + len(body) / _NBYTES_PER_WEIGHT, headers)


def with_query(route: str, request: web.Request) -> str:
    query = request.rel_url.raw_query_string
    return f"{route}?{query}" if query else route


def new_id() -> str:
    return secrets.token_hex(16)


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


def _drop_handoff(fields: Fields) -> None:
    for name in _HANDOFF_FIELDS.intersection(fields):
        del fields[name]
    if "vllm_xargs" in fields:  # vLLM looks for hand-off fields here too.
        with contextlib.suppress(ValueError):
            extra = decode(fields["vllm_xargs"], Fields)
            kept = {name: value for name, value in extra.items() if name not in _HANDOFF_FIELDS}
            fields["vllm_xargs"] = msgspec.Raw(encode(kept))
