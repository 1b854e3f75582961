"""A prefill and a decode server with settings of their own, beside one server that has neither."""

import contextlib
from types import SimpleNamespace

from ..clients import new_stack, sglang

CHUNKED = "--chunked-prefill-size 64"
# Within a page, whole chunks, and several chunks with a part of a page.
PROMPTS = [list(range(first, first + count)) for first, count in [(100, 5), (200, 128), (400, 171)]]


@contextlib.contextmanager
def pair(logs, prefill="", decode="", both="", *, backend="kvflow", model=sglang.MODEL, **environment):
    """`both` are the lone server's arguments too."""
    with new_stack(logs) as stack:
        shared = {"backend": backend, "model": model, **environment}
        alone = sglang.serve(stack, "alone", *both.split(), model=model)
        first = sglang.prefill(stack, *f"{CHUNKED} {both} {prefill}".split(), **shared)
        second = sglang.decode(stack, *f"{both} {decode}".split(), **shared)
        stack.wait(alone, "/health")
        servers = {"proxy": sglang.proxy(stack, first, second), "prefill": first.server, "decode": second}
        yield SimpleNamespace(**servers, alone=alone, all=(*servers.values(), alone))
