"""Try every path that NPU memory can take, and end with a short report to send to kvflow's maintainers.

Alone, it starts both ends. Between hosts, run it with --listen on one and --peer on the other, with the same
KVFLOW_SECRET. The exit status is 1 if a path that should work does not. Trying hixl opens ports that the
secret does not guard, until the run ends; --paths can leave it out.
"""

import argparse
from collections.abc import Coroutine

from kvflow import InvalidArgumentError
from kvflow.cli.bench import listener, options
from kvflow.cli.harness.mirror import parse_device
from kvflow.cli.qualify import runner
from kvflow.cli.qualify.ends import Target
from kvflow.cli.qualify.paths import PATHS
from kvflow.cli.serving import until_terminated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_roles(parser, listening="be the other end of one run")
    parser.add_argument("--device", type=_npu, default="npu:0", help="this end's NPU (default: %(default)s)")
    parser.add_argument(
        "--other-device", type=_npu, metavar="DEVICE", help="alone, the other end's (default: the next NPU)"
    )
    add = parser.add_argument_group("what to try (not with --listen)").add_argument
    add(
        "--paths",
        type=options.some_of(list(PATHS)),
        metavar="A,B",
        help=f"of {', '.join(PATHS)} (all that apply); one that is named must work",
    )
    add("--quick", action="store_true", help="tiny sizes, to see that everything works")
    add(
        "--wait", type=options.seconds, metavar="SECONDS", help="for the listener to be reached and free (60)"
    )
    add("--timeout", type=options.seconds, metavar="SECONDS", help="for each path, before it has hung (300)")


def run(args: argparse.Namespace) -> Coroutine[None, None, None] | None:
    if args.other_device and (args.listen or args.peer):
        raise InvalidArgumentError("--other-device is for a run alone; give the other end its own --device")
    if not args.listen:
        runner.run(args)
        return None
    options.refuse_at_listener(args, "paths", "quick", "wait", "timeout")
    return _listen(args)


@until_terminated
async def _listen(args: argparse.Namespace) -> None:
    await listener.serve(Target(args.device, {"insecure": args.insecure}), args.listen, Target.COMMANDS)


def _npu(text: str) -> str:
    try:
        if (device := parse_device(text)).startswith("npu"):
            return device
    except argparse.ArgumentTypeError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not npu:N; for host or GPU memory, use `kvflow bench`")
