"""Run an OpenAI-compatible proxy in front of prefill and decode workers.

It prints its URL, and on SIGTERM or SIGINT finishes the requests in flight. A second signal cuts them off.
"""

import argparse
import asyncio
import contextlib
import gc
import inspect
import os
import resource
import signal

from kvflow import InvalidArgumentError
from kvflow._util.log import log
from kvflow._util.text import words_of
from kvflow.cli import serving
from kvflow.control.address import parse_address
from kvflow.proxy import Proxy
from kvflow.proxy.flows import FLOWS, flow_name
from kvflow.proxy.settings import check_token

# Each is the `Proxy` argument of the same name, whose default applies.
_OPTIONS = {
    "registry": (str, "URL", "also use the workers announced at tcp://host:port or etcd://host:port"),
    "api_key": (str, "KEY", "what clients must send as a bearer token (or KVFLOW_API_KEY)"),
    "admin_token": (str, "TOKEN", "opens the admin routes to other users and hosts (or KVFLOW_ADMIN_TOKEN)"),
    "worker_api_key": (str, "KEY", "the bearer token for workers (or OPENAI_API_KEY)"),
    "advertise": (str, "URL", "where decode workers reach the proxy, in the layerwise flow"),
    "bootstrap_port": (int, "PORT", "of prefill workers that are given without one"),
    "max_in_flight": (int, "N", "requests at once; more get 429"),
    "max_body": (str, "SIZE", "a larger request gets 413"),
    "max_retries": (int, "N", "further tries while nothing has been sent to the client"),
    "retry_delay": (float, "SECONDS", "before the first retry, doubling"),
    "health_interval": (float, "SECONDS", "between health checks"),
    "health_timeout": (float, "SECONDS", "for one health check"),
    "max_waiting_checks": (int, "N", "for an added worker to come up (no limit)"),
    "worker_timeout": (float, "SECONDS", "how long a worker may be silent on a request"),
    "drain_timeout": (float, "SECONDS", "how long requests get to finish after a signal"),
}
_VLLM_ASCEND_FLAGS = {
    "health_interval": ["--waiting-retry-interval"],
    "max_waiting_checks": ["--max-waiting-retries"],
}
_FROM_ENVIRONMENT = {
    "api_key": "KVFLOW_API_KEY",
    "admin_token": "KVFLOW_ADMIN_TOKEN",
    "worker_api_key": "OPENAI_API_KEY",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = {name: each.default for name, each in inspect.signature(Proxy).parameters.items()}
    host, port = parse_address(inspect.signature(Proxy.serve).parameters["listen"].default)
    add = parser.add_argument
    add("--host", default=host, help="default: %(default)s")
    add("--port", type=int, default=port, help="0 picks a free one (default: %(default)s)")
    for role, note in (("prefill", ", each with its bootstrap port after it if needed"), ("decode", "")):
        add(
            f"--{role}",
            nargs="+",
            action="extend",
            default=[],
            metavar="URL",
            help=f"host:port or URLs{note}",
        )
    add(
        "--flow",
        type=flow_name,
        choices=FLOWS,
        default=defaults["flow"],
        help="how workers hand over (%(default)s)",
    )
    for name, (kind, metavar, text) in _OPTIONS.items():
        flags, default = [f"--{name.replace('_', '-')}", *_VLLM_ASCEND_FLAGS.get(name, [])], defaults[name]
        add(*flags, type=kind, metavar=metavar, help=text if default is None else f"{text} ({default})")
    serving.add_arguments(parser)
    ascend = parser.add_argument_group("as in vllm-ascend's example proxy")
    for role in ("prefiller", "decoder"):
        ascend.add_argument(f"--{role}-hosts", nargs="+", default=[], metavar="HOST")
        ascend.add_argument(f"--{role}-ports", nargs="+", default=[], metavar="PORT")
    ascend.add_argument("--workers", type=int, default=1, metavar="N", help="ignored: it is one process")


async def run(args: argparse.Namespace) -> None:
    with serving.observed(args, (args.host, args.port)) as announce:
        proxy, task = _proxy(args), asyncio.current_task()
        assert task
        _tune_process()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            async with proxy.serve((args.host, args.port)) as url:
                announce(url)
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    if task.uncancel():  # A second signal has come. After just one, the proxy drains.
                        raise


def _proxy(args: argparse.Namespace) -> Proxy:
    if args.workers != 1:
        log.warning("--workers is ignored: the proxy is one process")
    given = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    for name, variable in _FROM_ENVIRONMENT.items():
        if name not in given:
            given[name] = check_token(os.environ.get(variable), variable)
    workers = _workers(args)
    if not (all(workers) or args.registry):
        log.warning("it needs workers of both roles, and answers 503 until /instances/add has given it them")
    return Proxy(*workers, flow=args.flow, **given)


def _workers(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    prefill: list[str] = []
    for word in _words(args.prefill):
        if not (prefill and (word.isdigit() or word.lower() == "none")):
            prefill.append(word)
        elif word.isdigit() and args.flow not in ("transfer-id", "bootstrap"):
            raise InvalidArgumentError(
                f"--prefill has the port {word} by itself; write a worker as 'host:{word}', or, if that is "
                "a bootstrap port, add --flow bootstrap or --flow transfer-id"
            )
        elif word.isdigit():  # SGLang's router takes "none" for the default.
            prefill[-1] += f"?bootstrap_port={word}"
    # If no workers are given in any way, vllm-ascend's defaults apply.
    defaults = not (args.prefill or args.decode or args.registry)
    return (
        prefill + _paired("prefiller", args.prefiller_hosts, args.prefiller_ports, "8001", defaults),
        _words(args.decode) + _paired("decoder", args.decoder_hosts, args.decoder_ports, "8002", defaults),
    )


def _words(arguments: list[str]) -> list[str]:
    return words_of(" ".join(arguments))


def _paired(role: str, hosts: list[str], ports: list[str], default_port: str, defaults: bool) -> list[str]:
    if not (hosts or ports or defaults):
        return []
    ports = _words(ports) or [default_port]
    hosts = _words(hosts) or ["localhost"] * len(ports)
    if len(hosts) != len(ports):
        raise InvalidArgumentError(f"--{role}-hosts has {len(hosts)}, but --{role}-ports has {len(ports)}")
    return [_with_port(host, port) for host, port in zip(hosts, ports, strict=True)]


def _with_port(host: str, port: str) -> str:
    scheme, separator, host = host.rpartition("://")
    return f"{scheme}{separator}{parse_address((host.removesuffix('/'), port))}"


def _tune_process() -> None:
    """Allow for many streams: each takes two descriptors, and makes many short-lived objects."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    gc.set_threshold(20_000)
