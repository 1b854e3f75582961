"""Work that the package runs side by side leaves its caller's cancellation as it was."""

import asyncio

import pytest
from support import outcome, started, still_pending, tcp_only

import kvflow
from kvflow._util.tasks import together


async def fail():
    await asyncio.sleep(0)
    raise LookupError


@tcp_only
async def test_a_link_whose_lanes_were_refused_still_ends_with_a_deadline_error(lab):
    near, far = await lab.near(), await lab.far()
    relay = await lab.relay(far.address)
    relay.inbound.pause()
    linking = await started(near.engine.link(relay.address, timeout=1))
    await relay.inbound.holding()
    relay.refuse()
    relay.inbound.resume()
    assert isinstance(await outcome(linking), kvflow.DeadlineError)


async def test_a_timeout_still_works_after_an_error_inside_it():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as scope:
            with pytest.raises(LookupError):
                await together([fail, asyncio.Event().wait])
            scope.reschedule(0)
            await asyncio.Event().wait()


@pytest.mark.parametrize("cancelled", [False, True])
async def test_an_error_waits_for_the_others_and_hides_no_cancellation(cancelled):
    stopping, stopped = asyncio.Event(), asyncio.Event()

    async def slow_to_stop():
        while not stopped.is_set():
            try:
                await stopped.wait()
            except asyncio.CancelledError:
                stopping.set()

    running = await started(together([slow_to_stop, fail]))
    await stopping.wait()
    if cancelled:
        running.cancel()
    assert await still_pending(running)
    stopped.set()
    assert isinstance(await outcome(running), asyncio.CancelledError if cancelled else LookupError)
