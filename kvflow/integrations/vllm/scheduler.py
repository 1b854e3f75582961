"""The scheduler's half: decides what each request loads, and what it holds at its end."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._util.log import log
from ...blocking.threaded import unwrap
from ...engine.handoff.tickets import ticket
from ...errors import InvalidArgumentError
from ..common.announcement import announced
from ..common.stats import Stats
from ..common.store import opened
from . import prompts, refusals
from .adapters import Adapters
from .background import Background
from .groups import KVCacheGroup
from .metadata import Fetch, Hold, Offer, Prefix, StepMetadata, WorkerInfo
from .options import STORE_NAMESPACE, Options
from .prefixes import Lookup, Prefixes
from .prompts import Tokens
from .refusals import Refusal
from .saves import Saves
from .tickets import Tickets
from .transfer_params import TransferParams, is_foreign, offer_key, prompt_name

_COMPLETED = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")


@dataclass(slots=True)
class _RequestState:
    """What is known of a request that has not finished."""

    request: Any
    handoff_tokens: int  # The prompt, less the last tokens that decode computes.
    adapter: str = ""  # Its identity.
    offer_digest: str | None = None  # The prompt's, if another server waits for its KV.
    params: TransferParams | None = None  # Until its tickets have been used or declined.
    ticket: str | None = None  # The first of those tickets, if they are this request's to use.
    may_load: bool = True  # A request loads once. After a failure or a preemption, it computes.
    refused: bool = False  # vLLM is about to end it.
    local_tokens: int = 0
    lookup: Lookup | None = None


class Scheduler:
    """No call waits for a peer: vLLM's scheduling loop must not.

    `recomputes` is vLLM's policy for a failed load. `refuse` ends a request, if this vLLM has a way to.
    Unless this is the server's `only_connector`, a hand-off that it cannot take part in may be another's.
    A draft model's KV depends on the `lookahead` tokens after each position. With `checksums`, vLLM compares
    the two sides of a hand-off. Its `saves` are followed only if the server `publishes_events`.
    """

    def __init__(
        self,
        options: Options,
        groups: list[KVCacheGroup],
        adapters: Adapters,
        *,
        produces: bool,
        consumes: bool,
        recomputes: bool = True,
        refuse: Callable[[Any, Refusal], None] | None = None,
        only_connector: bool = True,
        lookahead: int = 0,
        checksums: bool = False,
        publishes_events: bool = False,
    ) -> None:
        if options.store and [group.kind for group in groups] != ["full"]:
            raise InvalidArgumentError(
                "the store needs a model whose layers all keep every token; for one that mixes in "
                "sliding windows, pass --disable-hybrid-kv-cache-manager"
            )
        self._options, self._groups, self._adapters = options, groups, adapters
        self._produces, self._consumes = produces, consumes
        self._recomputes, self._end_request = recomputes, refuse
        self._only_connector, self._publishes_events = only_connector, publishes_events
        self._alignment = math.lcm(*(group.block_size for group in groups))
        self._keeps_every_token = all(group.kind == "full" for group in groups)
        # Decode computes the last token, to sample from, and those where prefill's draft has read a guess.
        self._left_to_decode = max(lookahead, 1)
        if checksums and self._keeps_every_token and lookahead <= 1:
            # vLLM compares only blocks that are as full on both sides. It computes the last token again.
            self._left_to_decode = 0
        self.stats, self.saves = Stats(), Saves()
        self._workers: list[WorkerInfo] = []
        self._can_prefill = True
        self._requests: dict[str, _RequestState] = {}
        self._tickets_in_use: set[str | None] = set()  # Each request's `ticket`.
        self._metadata = StepMetadata()
        self._stack = contextlib.ExitStack()
        self._engine, self._store = self._stack.enter_context(opened(options, STORE_NAMESPACE))
        engine, runner = unwrap(self._engine)
        self._background = Background(runner)
        self._tickets = Tickets(engine, self._background, options.ttl)
        self._prefixes = self._store and Prefixes(
            self._store, self._background, self.stats, groups[0].block_size, lookahead, options.lookup_timeout
        )
        self.close = self._stack.close

    def set_workers(self, workers: Iterable[WorkerInfo]) -> None:
        self._workers = list(workers)
        if len(weights := sorted({worker.weights for worker in self._workers})) > 1:
            raise InvalidArgumentError(
                f"this server's workers have different models at one path ({weights[0]}, and {weights[1]}); "
                'give every host the same files, or if each has only its part, name the whole with "model_id"'
            )
        self._can_prefill = all(worker.can_prefill for worker in self._workers)
        if not self._can_prefill and (self._produces or not self._end_request):
            why = 'its kv_role is not "kv_consumer"' if self._produces else "this vLLM cannot refuse a prompt"
            raise InvalidArgumentError(
                f"vllm-ascend has freed weights that a prefill needs, and {why}, so a prefill would kill "
                f"this server; {refusals.KEEP_PREFILL_WEIGHTS}"
            )
        if self._prefixes:
            self._prefixes.layouts = [layout for worker in self._workers for layout in worker.layouts]
        options = self._options
        if options.registry and options.announce:  # Only now is it known which weights it has.
            roles = ["prefill"] * self._produces + ["decode"] * self._consumes
            listing = announced(options.registry, options.announce, roles, weights[0], options.trust())
            self._stack.enter_context(listing)

    def disable_store(self) -> None:
        """From now on, nothing is looked up or saved."""
        if self._prefixes:
            log.warning(
                "The weights may have changed, so this server does without the store until it restarts"
            )
        self._prefixes = None

    def add(self, request: Any) -> None:
        state = _RequestState(request, request.num_prompt_tokens - self._left_to_decode)
        self._requests[request.request_id] = state
        state.params = TransferParams.of(request)
        adapter = self._adapters.identity(request.lora_request)
        state.adapter = adapter or ""
        shareable = adapter is not None and prompts.shareable(request)
        if self._only_connector and (cause := self._misdirected(request, state)):
            self.stats.record_failure("handoff_send" if _for_remote_decode(request) else "handoff_load")
            self._refuse(request.request_id, refusals.incompatible(cause))
        elif state.handoff_tokens < 1 or not shareable or prompts.wants_every_position(request):
            state.may_load = False
        elif state.params and self._consumes:
            self._take_params(request, state, state.params)
        elif self._produces and _for_remote_decode(request):
            self._prepare_offer(request, state)

    def may_load(self, request: Any) -> bool:
        state = self._requests[request.request_id]
        return state.may_load and bool(state.ticket or self._prefixes)

    def is_handed_over(self, request: Any) -> bool:
        """Whether what it loads comes from prefill, and not from the store."""
        return self._requests[request.request_id].ticket is not None

    def matched_tokens(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens can be loaded after `local_tokens`, or None if the request must not run yet."""
        state = self._requests[request.request_id]
        # vLLM asks about every waiting request on every step, so these come first.
        if state.refused or (state.lookup and state.lookup.pending):
            return None
        tokens = self._loadable_tokens(state, local_tokens)
        if tokens is None or self._can_prefill:
            return tokens
        # One token is computed as a decode step. A resumable request gets more prompt later.
        if request.num_tokens - local_tokens - tokens <= 1 and not request.resumable:
            return tokens
        preempted = refusals.needs_new_prefill("it was preempted on a decode worker that cannot prefill")
        self._refuse(request.request_id, preempted if request.num_preemptions else refusals.not_handed_over())
        return None

    def allocated(self, request: Any, blocks: Sequence[Sequence[int]], tokens: int) -> None:
        """`blocks` are all of the request's, by group, and `tokens` are to be loaded into them."""
        name, state = request.request_id, self._requests[request.request_id]
        if not state.may_load:
            return
        state.may_load, lookup, state.lookup = False, state.lookup, None
        self._tickets.forget(name)
        wanted = range(state.local_tokens, state.local_tokens + tokens)
        if not tokens:
            if state.ticket:
                self._decline(state)
        elif state.ticket and state.params:
            sides = zip(self._groups, blocks, state.params.block_sizes, strict=True)
            spans = [group.span(ids, wanted, their_size) for group, ids, their_size in sides]
            self._metadata.loads[name] = Fetch(state.params.tickets, spans)
        elif lookup:
            into = self._groups[0].span(blocks[0], wanted).blocks
            first = wanted.start // self._groups[0].block_size
            self._metadata.loads[name] = Prefix(list(lookup.keys[first : first + len(into)]), into)

    def loaded(self, names: Iterable[str]) -> None:
        for name in names:
            if (state := self._requests.get(name)) and state.ticket:
                state.params = None

    def failed(self, causes: Mapping[str, Refusal]) -> None:
        """Loads that vLLM is about to be told have failed. It recomputes those that are not refused."""
        for name, cause in causes.items():
            if not (cause.retryable and self._recomputes and self._can_prefill):
                self._refuse(name, cause)

    def finish(self, request: Any, blocks: Sequence[Sequence[int]]) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks stay held until the workers release them, and its `kv_transfer_params`."""
        name = request.request_id
        state = self._requests.pop(name, None) or _RequestState(request, 0, params=TransferParams.of(request))
        self._tickets.forget(name)
        self._tickets_in_use.discard(state.ticket)
        if state.params and state.params.tickets[0] not in self._tickets_in_use:
            self._decline(state)
        # An aborted request may still be loading, and vLLM would free it twice if it were held as well.
        if request.status.name not in _COMPLETED or not prompts.shareable(request):
            return False, None
        if self._adapters.identity(request.lora_request) != state.adapter:  # It may have been reloaded.
            return False, None
        # Steps in flight, and drafts after a stop, count as computed before they are.
        computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        offer, params = self._offer(state, blocks) if computed >= state.handoff_tokens else (None, None)
        save = self._prefixes.to_save(request, state.adapter, blocks[0], computed) if self._prefixes else None
        if save and self._publishes_events:
            self.saves.add(request, len(save.blocks))
        if offer or save:
            self._metadata.holds[name] = Hold(offer, save)
        return bool(offer or save), params

    def take_metadata(self) -> StepMetadata:
        """Called on every step, so this also keeps the blocks of queued requests held."""
        self._tickets.renew_due()
        self._background.start()
        metadata, self._metadata = self._metadata, StepMetadata()
        return metadata

    def _misdirected(self, request: Any, state: _RequestState) -> str | None:
        """Why this server can never play the part in a hand-off that the request asks of it."""
        if is_foreign(request):
            return "the hand-off is another connector's; run KVFlowConnector on both, and the pull flow"
        if state.params and not self._consumes:
            return 'this server is used for decode, but its kv_role is "kv_producer"'
        if _for_remote_decode(request) and not self._produces:
            return 'this server is used for prefill, but its kv_role is "kv_consumer"'
        return None

    def _loadable_tokens(self, state: _RequestState, local_tokens: int) -> int | None:
        """None while the store is being asked."""
        # A block that is partly a local hit may be shared with other requests.
        if not state.may_load or local_tokens % self._alignment:
            return 0
        state.local_tokens = local_tokens
        held = state.handoff_tokens if state.ticket else self._stored_tokens(state)
        return None if held is None else held - local_tokens if held > local_tokens else 0

    def _stored_tokens(self, state: _RequestState) -> int | None:
        if not self._prefixes:
            return 0
        lookup = state.lookup or self._prefixes.look_up(state.request, state.adapter, state.local_tokens)
        state.lookup = lookup
        if not lookup:
            return 0
        return None if lookup.pending else self._prefixes.stored_tokens(lookup, state.local_tokens)

    def _take_params(self, request: Any, state: _RequestState, params: TransferParams) -> None:
        # vLLM gives the same params to every prompt of a list, and to every sample of a prompt.
        name, first = request.request_id, params.tickets[0]
        if not params.is_for(digest := Tokens.of(request, state.adapter).digest()):
            self.stats.record_failure("handoff_load")
            log.warning("Request %r has tickets for another prompt or adapter, so it loads nothing", name)
        elif cause := self._mismatch(params, prompt_name(digest, state.handoff_tokens)):
            self.stats.record_failure("handoff_load")
            self._refuse(name, refusals.incompatible(cause))
        elif first not in self._tickets_in_use:
            state.ticket = first
            self._tickets_in_use.add(first)
            self._tickets.keep(name, params.tickets)

    def _mismatch(self, params: TransferParams, prompt: str) -> str | None:
        if len(params.block_sizes) != len(self._groups):
            return (
                f"prefill has {len(params.block_sizes)} KV cache groups, and decode {len(self._groups)}; "
                "give both one model and draft, and --disable-hybrid-kv-cache-manager to both or to neither"
            )
        if params.prompt != prompt:
            return (
                "prefill and decode leave different numbers of the prompt's tokens to decode; give both one "
                "version of kvflow, one --speculative-config and one enable_kv_checksum"
            )
        return None

    def _refuse(self, name: str, refusal: Refusal) -> None:
        state = self._requests.get(name)
        if not state or state.refused:
            return
        level = logging.ERROR if refusal.status == 500 else logging.WARNING
        log.log(level, "Request %r: %s", name, refusal.message)
        if self._end_request:
            state.refused = True
            self._end_request(state.request, refusal)

    def _decline(self, state: _RequestState) -> None:
        if state.params:
            self._tickets.decline(state.params.tickets)
            state.params = None

    def _prepare_offer(self, request: Any, state: _RequestState) -> None:
        # Windows, states and rings move on with each token, so prefill must stop where decode begins.
        if self._keeps_every_token or request.max_tokens == 1:
            state.offer_digest = Tokens.of(request, state.adapter).digest()
            if not self._keeps_every_token:
                prompts.drop_last_tokens(request, self._left_to_decode)

    def _offer(
        self, state: _RequestState, blocks: Sequence[Sequence[int]]
    ) -> tuple[Offer, dict[str, Any]] | tuple[None, None]:
        if not state.offer_digest:
            return None, None
        prompt = prompt_name(state.offer_digest, state.handoff_tokens)
        key, tokens = offer_key(prompt), range(state.handoff_tokens)
        spans = [group.span(ids, tokens) for group, ids in zip(self._groups, blocks, strict=True)]
        tickets = [ticket(worker.endpoint, key) for worker in self._workers]
        params = TransferParams(tickets, prompt, [group.block_size for group in self._groups])
        return Offer(key, spans), params.encode()


def _for_remote_decode(request: Any) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get("do_remote_decode"))
