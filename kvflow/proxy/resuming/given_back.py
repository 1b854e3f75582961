"""Streams that kvflow's connector ends after they have begun, since decode cannot prefill them again."""

from ..answers import Answer, start_of_event
from ..restarts import find_restart
from .events import PREEMPTED


def with_restart_as_preemption(answer: Answer) -> Answer:
    """The same answer, but with a preemption event in the place of that error."""
    if not (rest := answer.rest):
        return answer

    async def read() -> bytes:
        chunk = await rest()
        found = find_restart(chunk)
        return chunk[: start_of_event(chunk, found.start())] + PREEMPTED if found else chunk

    return answer._replace(rest=read)
