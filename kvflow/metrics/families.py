"""Every metric, by its name after `kvflow_`. docs/operations.md lists the same."""

from typing import Literal, NamedTuple

from .._native import LATENCY_BOUNDS

_REQUEST_BOUNDS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Family(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    help: str
    bounds: tuple[float, ...] = ()


def _counter(labels: str, text: str) -> Family:
    return Family("counter", tuple(labels.split()), text)


def _gauge(labels: str, text: str) -> Family:
    return Family("gauge", tuple(labels.split()), text)


def _histogram(labels: str, text: str, bounds: tuple[float, ...] = LATENCY_BOUNDS) -> Family:
    return Family("histogram", tuple(labels.split()), text, bounds)


FAMILIES = {
    # These are kept in _native/core/counters.cpp.
    "transferred_bytes": _counter("engine operation transport", "Bytes of this engine's own transfers"),
    "transfer_seconds": _histogram("engine operation transport", "Time of the transfers that succeeded"),
    "transfer_failures": _counter("engine operation cause", "This engine's transfers that failed"),
    "transfers_in_flight": _gauge("engine", "This engine's transfers that have not ended"),
    "served_bytes": _counter("engine operation", "Bytes of the transfers that peers started"),
    "served_transfers": _counter("engine operation", "Transfers that peers started, and that succeeded"),
    "served_failures": _counter("engine operation cause", "Transfers that peers started, and that failed"),
    "handoffs": _counter("engine kind outcome", "Offers and reservations that have ended"),
    "handoffs_open": _gauge("engine kind", "Offers and reservations that have not ended"),
    "blocks_held": _gauge("engine kind", "Blocks that offers and reservations hold"),
    # The rest of an engine.
    "ticket_call_seconds": _histogram("engine call", "Time of the calls on tickets that succeeded"),
    "ticket_call_failures": _counter("engine call cause", "Calls on tickets that failed"),
    "links": _gauge("engine transport", "Links to other engines"),
    "links_ended": _counter("engine", "Links that have ended, for any reason"),
    "link_failures": _counter("engine cause", "Calls that could not link"),
    "connections_refused": _counter("engine cause", "Connections that did not become a link"),
    "hixl_retired_bytes": _gauge("engine", "Device buffers that are out of use after an unfinished READ"),
    "unread_messages": _gauge("engine", "Messages that wait for receive()"),
    "registry_in_touch": _gauge("engine", "1 while the engine reaches its registry"),
    # A store's client.
    "store_lookups": _counter("engine namespace call result", "Keys that this member looked for"),
    "store_puts": _counter("engine namespace result", "Keys that this member put"),
    "store_bytes": _counter("engine namespace call", "Bytes of the values that it got, or stored"),
    "store_call_seconds": _histogram("engine namespace call", "Time of the store's calls that returned"),
    "store_call_failures": _counter("engine namespace call cause", "The store's calls that raised"),
    "store_visit_failures": _counter("engine cause", "Visits to a node that failed, and cost its keys"),
    "store_nodes": _gauge("engine namespace", "Nodes that this member sees"),
    # A store's node.
    "node_lookups": _counter("engine call result", "Keys that this node was asked for"),
    "node_evictions": _counter("engine", "Values that this node dropped to make room"),
    "node_keys": _gauge("engine", "Values that this node holds"),
    "node_used_bytes": _gauge("engine", "Memory that its values take"),
    "node_capacity_bytes": _gauge("engine", "Memory that it has for values"),
    "node_index_bytes": _gauge("engine", "Memory that its index takes beside that"),
    "node_copied_bytes": _counter("engine reason", "Bytes that it copied to other nodes"),
    "node_disk_used_bytes": _gauge("engine", "What its files take"),
    "node_disk_capacity_bytes": _gauge("engine", "What they may take"),
    "node_disk_unwritten_bytes": _gauge("engine", "Values in memory that wait for the disk"),
    "node_disk_bytes": _counter("engine what", "Bytes written, read, or evicted before they were written"),
    "node_disk_failures": _counter("engine cause", "Reads and writes of the disk that failed"),
    # A registry.
    "registry_members": _gauge("", "Members that are connected"),
    "registry_entries": _gauge("", "Entries that they hold"),
    "registry_connections_refused": _counter("cause", "Connections that did not become a member"),
    # A proxy.
    "proxy_requests": _counter("route status", "Requests by how they ended"),
    "proxy_failures": _counter("cause", "Requests that failed"),
    "proxy_bytes": _counter("direction", "Bytes of requests' bodies, and of the answers passed on"),
    "proxy_first_byte_seconds": _histogram("", "Time until an answer begins", _REQUEST_BOUNDS),
    "proxy_request_seconds": _histogram("", "Time until a request ends", _REQUEST_BOUNDS),
    "proxy_in_flight": _gauge("", "Requests in flight"),
    "proxy_retries": _counter("", "Tries after a request's first"),
    "proxy_resumes": _counter("method", "Times that a preempted request was taken up again"),
    "proxy_releases": _counter("outcome", "Hand-offs that the proxy gave up"),
    "proxy_skipped_prefills": _counter("cause", "Answers for which decode computed the prompt itself"),
    "proxy_worker_ready": _gauge("role worker", "1 if it gets requests"),
    "proxy_worker_load": _gauge("role worker", "The tokens of its calls that it has still to compute"),
    "proxy_worker_errors": _counter("role worker", "Its calls that failed, also those that were retried"),
    "proxy_queue_seconds": _histogram("role worker", "Time until a request was sent on", _REQUEST_BOUNDS),
    "proxy_prefill_seconds": _histogram("role worker", "Time of a call to prefill", _REQUEST_BOUNDS),
    "proxy_first_token_seconds": _histogram("role worker", "Time until the first token", _REQUEST_BOUNDS),
}
