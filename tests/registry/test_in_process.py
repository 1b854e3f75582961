"""The registry that a process has when it is given none."""

import asyncio
import os
import threading

from registry.members import LEASE, watching

from kvflow.control.trust import Trust
from kvflow.registry import membership_of


def test_threads_with_their_own_loops_share_it():
    together, agreed = threading.Barrier(4), []

    async def take_part(name):
        member = membership_of(None, Trust(), LEASE)
        seen = await watching(member)
        for number in range(200):
            await member.publish(f"nodes/{name}", number)
        await seen.becomes(dict.fromkeys("abcd", 199))
        agreed.append(name)
        together.wait(20)
        await member.close()

    threads = [threading.Thread(target=asyncio.run, args=[take_part(name)]) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(agreed) == list("abcd")


async def view():
    return (await watching(membership_of(None, Trust(), LEASE))).now


def test_a_member_goes_with_its_loop():
    asyncio.run(membership_of(None, Trust(), LEASE).publish("nodes/a", 1))
    assert asyncio.run(view()) == {}


async def test_a_forked_child_finds_it_empty(lab):
    async def entries_after_a_fork(side):
        member = membership_of(None, Trust(), LEASE)
        await member.publish("nodes/a", 1)
        if (pid := os.fork()) == 0:
            found = []
            thread = threading.Thread(target=lambda: found.append(asyncio.run(view())))
            thread.start()
            thread.join()
            os._exit(0 if found == [{}] else 1)
        status, in_parent = os.waitpid(pid, 0)[1], (await watching(member)).now
        await member.close()
        return status, in_parent

    assert await (await lab.process()).run(entries_after_a_fork) == (0, {"a": 1})
