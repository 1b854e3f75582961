"""The table has the code's figures."""

import re

from kvflow._util.sizes import nbytes_of
from kvflow.registry.table import MAX_NBYTES

from .table import LIMITS, ROOT

LINK = "_native/core/link.cpp"

# Each row's constants, in the order of its figures.
CONSTANTS = {
    "Block ids or spans in one call": "_native/arguments.pxi:MAX_ITEMS",
    "Blocks in a cache": "memory/geometry.py:_MAX_BLOCKS",
    "Layers in a cache or a call": "memory/geometry.py:_MAX_LAYERS",
    "Entries of a `kv` axis, and of a `token` axis": "memory/geometry.py:_MAX_KV,_MAX_TOKENS",
    "Dimensions of a shape": "memory/dimensions.py:_MAX_DIMENSIONS",
    "A name, or a hand-off's key": "engine/settings.py:_MAX_NAME_LENGTH",
    "A message, packed": "engine/mailbox.py:_MAX_MESSAGE_NBYTES",
    "Unread messages": "_native/core/mailbox.h:kMaxMessages,kMaxNbytes",
    "Registrations, and selections that are offered or reserved": "_native/core/grant_table.h:kSlots",
    "Worker threads": "engine/settings.py:_MAX_WORKERS",
    "Look-ups waiting for a name": "engine/registrations.py:_MAX_WAITERS",
    "Look-ups behind a blocked loop": "_native/core/events.h:kMaxQueries,kMaxQueryNbytes",
    "Links of an engine, with those being negotiated": "engine/links.py:_MAX_LINKS",
    "Connections not yet authenticated": "control/acceptor.py:_MAX_PENDING",
    "Time to authenticate": "control/acceptor.py:AUTH_TIMEOUT",
    "A handshake's frame": "control/handshake.py:MAX_FRAME_NBYTES",
    "A request's or an answer's frame": "_native/core/channel.h:kMaxFrameNbytes",
    "Requests in flight on a link": f"{LINK}:kBudgetNbytes,kMinCost",
    "Calls on a link, with those that wait": f"{LINK}:kMaxCalls",
    "Answers that a peer has not read": f"{LINK}:kMaxUnreadNbytes",
    "Slices that a peer has not read": "_native/backends/tcp/lane.cpp:kMaxOutgoing",
    "Tickets in one call": "engine/handoff/tickets.py:_MAX_TICKETS",
    "Readers of an offer": "engine/handoff/claimant.py:_MAX_READERS",
    "Token positions": "memory/selection.py:_MAX_POSITIONS",
    "Calls waiting for tickets not yet issued": "_native/handoff/leases.cpp:kMaxParked",
    "Ended keys; early declines and renewals": "_native/handoff/ttl_cache.h:kMaxAge,kMaxEntries",
    "A store's key": "store/keys.py:_MAX_KEY_NBYTES",
    "Keys in one call": "store/keys.py:MAX_KEYS",
    "Keys times layouts in one call": "store/store.py:_MAX_KEYS_TIMES_LAYOUTS",
    "Buffers in one call": "store/values.py:MAX_PIECES",
    "Tokens in `block_keys`": "store/keys.py:_MAX_TOKENS",
    "An entry's key and value, in any back end": "registry/entries.py:MAX_KEY_NBYTES,MAX_VALUE_NBYTES",
    "All entries": "registry/table.py:MAX_ENTRIES,MAX_NBYTES",
    "Members": "registry/server.py:_MAX_MEMBERS",
    "Prefixes that one member watches": "registry/table.py:MAX_WATCHES",
    "Changes that one member has not read": "registry/messages.py:MAX_UNREAD_NBYTES",
    "Changes that all members have not read": "registry/backlog.py:_MAX_BACKLOG_NBYTES",
    "Ranks": "group/messages.py:MAX_RANKS",
    "A value, packed": "engine/mailbox.py:_MAX_MESSAGE_NBYTES",
    "A value in `all_gather`": "group/messages.py:_MAX_FAN_OUT_NBYTES",
    "Calls waiting on one rank": "group/pending.py:_MAX_WAITING",
    "Requests at once": "proxy/proxy.py:max_in_flight",
    "Workers of a proxy": "proxy/processes/shared.py:MAX_WORKERS",
    "The headers of a request": "proxy/http/server.py:_MAX_HEAD_NBYTES",
    "A request's body": "proxy/proxy.py:max_body",
    "A pause in that body": "proxy/http/bodies.py:_MAX_PAUSE_IN_BODY",
    "Fields in that body": "proxy/request.py:_MAX_FIELDS",
    "All bodies at once; callbacks have as much again": "proxy/http/bodies.py:_MIN_NBYTES,_LARGEST_BODIES",
    "Choices in a request": "proxy/fanout.py:_MAX_CHOICES",
    "Prompts in a batch for `/generate`": "proxy/flows/bootstrap.py:_MAX_IN_BATCH",
    "The body of an admin call": "proxy/routes/admin.py:_MAX_ADMIN_NBYTES",
    "The body of a worker's callback": "proxy/flows/layerwise.py:_MAX_CALLBACK_NBYTES",
    "An answer that is not a stream": "proxy/http/upstream.py:_MAX_WHOLE_NBYTES",
    "The headers of an answer": "proxy/http/upstream.py:_MAX_HEAD_NBYTES",
    "Resumes of a preempted choice": "proxy/resuming/resumer.py:_MAX_RESUMES",
    "What is kept of a stream, compressed": "proxy/resuming/transcript.py:_MAX_KEPT_NBYTES",
    "An event, in a stream that the proxy joins or edits": "proxy/events.py:_MAX_EVENT_NBYTES",
    "Time that a client reads nothing": "proxy/http/downstream.py:_MAX_PAUSE_IN_READING",
    "Time that a client's connection is idle": "proxy/http/server.py:_MAX_IDLE",
    "Connections to `--metrics-port`": "metrics/server.py:_MAX_CONNECTIONS",
}


def constant(source, name):
    """Read from the source, since native constants are not exported."""
    written = re.search(rf"\b{name}(?:: [^=]+)? = ([^,;#\n]+)", (ROOT / "kvflow" / source).read_text())[1]
    value = eval(written, {"MAX_NBYTES": MAX_NBYTES})
    return nbytes_of(value, name) if isinstance(value, str) else value


def test_the_table_states_the_codes_own_figures():
    places = {what: place.split(":") for what, place in CONSTANTS.items()}
    coded = {
        what: [constant(path, name) for name in names.split(",")] for what, (path, names) in places.items()
    }
    coded["Registrations, and selections that are offered or reserved"][0] -= 1  # The table's own slot.
    assert coded == LIMITS
