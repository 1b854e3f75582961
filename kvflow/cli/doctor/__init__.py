"""Say which transports and devices work here, why the others do not, and what to change.

Each is really tried. The exit status is 0 if any transport works. With an address it also links to the
engine there, with the environment's secret, and the status is 0 only if that works too.
"""

import argparse
import asyncio

from kvflow import DeviceError
from kvflow._util.time import seconds
from kvflow.control.address import parse_address

from . import cuda, hixl, host, link, npu, transports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", nargs="?", metavar="ADDRESS", help="an engine's HOST:PORT")
    parser.add_argument(
        "--timeout", type=float, default=5, metavar="SECONDS", help="for it to answer (default: %(default)s)"
    )


async def run(args: argparse.Namespace) -> None:
    address = None if args.address is None else parse_address(args.address)
    timeout = seconds(args.timeout, "--timeout", positive=True)
    usable = False
    async for finding in transports.examine():
        usable |= finding.works
        finding.show()
    (await transports.examine_encryption()).show()
    gpus, npus = await asyncio.gather(cuda.examine(), npu.examine())
    for finding in gpus + npus:
        finding.show()
    (await hixl.examine([each.subject for each in npus if each.works])).show()
    for finding in host.examine():
        finding.show()
    if not usable:
        raise DeviceError("no transport works here")
    if address:
        (await link.examine(address, timeout)).show()
