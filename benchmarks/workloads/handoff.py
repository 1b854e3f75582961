"""kvflow's hand-off: what a ticket costs, what resharding costs, and what overlap saves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median

from benchmarks.pair import linked
from benchmarks.process import RowProcess
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Model, Sizes, Split
from kvflow.cli.harness.timing import rate

ORDERS = {"head-major": "kv block head token dim", "token-major": "kv block token head dim"}
UNSHARDED = "unsharded"
# Tensor-parallel size and block size, of the source and of the destination.
SPLITS = {
    UNSHARDED: ((1, 16), (1, 16)),
    "TP 4 to 2": ((4, 16), (2, 16)),
    "TP 2 to 4": ((2, 16), (4, 16)),
    "blocks 16 to 128": ((1, 16), (1, 128)),
}
_WHOLE = Split(1, 16, ORDERS["head-major"])
_LAYER_SECONDS = 0.002


def fetch(row: Row, sizes: Sizes) -> Cases:
    """`paged`'s blocks, in turn by `pull_blocks` and by ticket."""
    with linked(replace(row, driver="kvflow_tickets"), sizes.paged) as pair:
        rounds = [(pair.round("pull"), pair.round("fetch")) for _ in range(3 * sizes.rounds + 1)][1:]
    for op, timings in zip(("pull", "fetch"), zip(*rounds, strict=True), strict=True):
        yield op, rate(timings)


def reshard(row: Row, sizes: Sizes) -> Cases:
    """A prompt of `sizes.model`. Each side's ranks share a process, and all fetch at once."""
    for order, axes in ORDERS.items():
        with ExitStack() as stack:
            sides = {
                case: stack.enter_context(_sides(row, sizes.model, Split(*src, axes), Split(*dst, axes)))
                for case, (src, dst) in SPLITS.items()
            }
            # The cases alternate, so that a busy spell on the machine slows them all alike.
            rounds = [
                [_fetch_once(*pair, seed) for pair in sides.values()] for seed in range(sizes.rounds + 1)
            ]
        for case, speeds in zip(SPLITS, zip(*rounds[1:], strict=True), strict=True):
            yield f"{order} {case}", {"gb_s": median(speeds), "min": min(speeds), "max": max(speeds)}


def overlap(row: Row, sizes: Sizes) -> Cases:
    """The same prompt, delivered after its last layer or layer by layer.

    The host sleeps while a layer is computed, as it does for an accelerator.
    """
    with _sides(row, sizes.model, _WHOLE, _WHOLE) as (prefill, decode):
        for case, by_layer in ("after the last layer", False), ("layer by layer", True):
            totals, tails = [], []
            for seed in range(sizes.rounds + 1):
                prefill.call("fill", seed + 1000 * by_layer)
                ticket = decode.call("reserve")
                decode.send("await_layers")
                start, computed = prefill.call("prefill", ticket, _LAYER_SECONDS, by_layer)
                arrived = decode.reply()
                decode.call("verify", seed + 1000 * by_layer)
                totals.append(arrived - start)
                tails.append(arrived - computed)
            yield case, {"total_ms": median(totals[1:]) * 1e3, "after_compute_ms": median(tails[1:]) * 1e3}


def offers(row: Row, sizes: Sizes) -> Cases:
    """An offer and a 4 KiB fetch, with few and with many other offers alive."""
    model = replace(sizes.model, tokens=16)
    with _sides(row, model, _WHOLE, _WHOLE) as few, _sides(row, model, _WHOLE, _WHOLE) as many:
        cases = {"few": (few, 100), "many": (many, sizes.live_offers)}
        for (prefill, _), live in cases.values():
            prefill.call("hold", live)
        rounds = [[_time_calls(*pair) for pair, _ in cases.values()] for _ in range(4 * sizes.rounds + 1)]
    for case, figures in zip(cases, zip(*rounds[1:], strict=True), strict=True):
        offer_us, fetch_us = map(median, zip(*figures, strict=True))
        yield case, {"offer_us": offer_us, "fetch_us": fetch_us}


@contextmanager
def _sides(row: Row, model: Model, src: Split, dst: Split) -> Iterator[tuple[RowProcess, RowProcess]]:
    row = replace(row, driver="kvflow_ranks")
    with RowProcess(row, "Side") as prefill, RowProcess(row, "Side") as decode:
        prefill.send("open", row.options, model, src)
        decode.call("open", row.options, model, dst)
        prefill.reply()
        yield prefill, decode


def _fetch_once(prefill: RowProcess, decode: RowProcess, seed: int) -> float:
    prefill.call("fill", seed)
    speed: float = decode.call("fetch", prefill.call("offer"))
    decode.call("verify", seed)
    return speed


def _time_calls(prefill: RowProcess, decode: RowProcess) -> tuple[float, float]:
    offer_us, tickets = prefill.call("time_offers", 50)
    return offer_us, decode.call("time_fetches", tickets)
