"""Removes keys from every node, and says so if one of them may yet bring a key back."""

import array
import asyncio
import secrets
from collections.abc import Collection
from typing import NamedTuple

import numpy

from ..errors import PeerLostError
from . import wire
from .placement import Member
from .session import Session
from .wire import Array, Verb

# A removal of this family names namespaces in place of keys, and stands for any of their labelled values.
LABELLED = 2

_MAX_PASSES = 10
_FIRST_DELAY = 0.005  # It doubles with each pass.


class _Answer(NamedTuple):
    copied: int
    disk_failed: int
    absence: int
    view: int


class UnconfirmedError(PeerLostError):
    """The keys are gone from the nodes that answered."""

    def __init__(self, why: str) -> None:
        super().__init__(f"could not make sure of the removal: {why}")


async def remove(
    session: Session,
    keys: Array,
    families: Collection[int] = (),
    formats: Collection[int] = (),
    *,
    despite_absence: bool = False,
) -> Array:
    """Say which were there. With no `families` or no `formats`, it removes all.

    `formats` are from a search of the session's members. Every node keeps the removal, and one that was away
    catches up from them before it serves again.
    """
    id, searched = secrets.randbits(64), set(session.members)
    # One that has joined since may have formats that the caller did not see, so it removes all.
    of_formats, of_all = (
        wire.request(
            Verb.REMOVE, (id,), array.array("Q", families).tobytes(), keys, array.array("Q", chosen).tobytes()
        )
        for chosen in (formats, ())
    )
    fleet, found = session.fleet, numpy.zeros(len(keys), bool)
    confirmed: dict[Member, _Answer] = {}

    def parse(_: Member, answer: bytes) -> _Answer:
        there, flags, view = wire.parse(answer, "u1", "u1", "<u8")
        wire.check_lengths(len(keys), there)
        wire.check_lengths(3, flags)
        wire.check_lengths(1, view)
        found[there > 0] = True
        return _Answer(*flags.tolist(), *view.tolist())

    for passes in range(1, _MAX_PASSES + 1):
        session.members = fleet.members
        requests = {each: of_formats if each in searched else of_all for each in session.working}
        confirmed |= (answers := await session.ask(requests, parse))
        if any(answer.copied for answer in answers.values()):
            # A copy that was on its way may have reached a node just after the removal did.
            doubt = "the keys are being put and copied again as fast as they are removed"
        elif not all(each in confirmed or each in session.failed for each in fleet.members):
            doubt = "nodes keep joining"
        elif {answer.view for answer in answers.values()} - {fleet.view}:
            # This member may not have heard of a node yet, and nothing would tell that one later.
            doubt = "the members do not yet agree on which nodes there are"
            await asyncio.sleep(min(_FIRST_DELAY * 2**passes, session.left))
        else:
            break
        if passes == _MAX_PASSES or not session.left:
            raise UnconfirmedError(doubt)
    for member, error in session.failed.items():
        if member in fleet.members or member.disk_capacity or not confirmed:
            raise UnconfirmedError(f"the node at {member.address} did not confirm it: {error}")
    if not confirmed:
        raise UnconfirmedError("no node is listed to keep it for those that may be away")
    if not fleet.lowlevel.membership.in_touch:
        raise UnconfirmedError("this member is out of touch with the registry, and may not know every node")
    for member, (_, disk_failed, absence, _) in confirmed.items():
        if disk_failed:
            raise UnconfirmedError(f"the node at {member.address} could not erase it from its disk")
        if (absence or fleet.absence_left) and not despite_absence:
            raise UnconfirmedError("a node with a disk is away; it will learn of the removal from the others")
    return found
