"""Run an OpenAI-compatible proxy in front of prefill and decode workers.

It prints its URL, and on SIGTERM or SIGINT finishes the requests in flight. A second signal cuts them off.
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import inspect
import os
import resource
import signal

from kvflow import InvalidArgumentError
from kvflow._util.log import log
from kvflow._util.sizes import whole_number
from kvflow._util.text import words_of
from kvflow.cli import serving
from kvflow.control.address import parse_address
from kvflow.proxy import Proxy
from kvflow.proxy.flows import FLOWS, flow_name
from kvflow.proxy.processes.supervisor import MAX_PROCESSES, Seat, Supervisor
from kvflow.proxy.processes.team import Team
from kvflow.proxy.service import Service
from kvflow.proxy.settings import Settings, check_token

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
    "drain_quiet": (float, "SECONDS", "after a signal, serve new requests too, until idle for so long"),
    "min_prefill_tokens": (int, "N", "a shorter prompt goes straight to decode"),
    "access_log": (str, "PATH", "append a line of JSON for each request; - is the standard output"),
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
_OTLP_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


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
    add("--prefill-optional", action="store_true", help="while no prefill worker is up, decode does without")
    add("--workers", type=int, default=1, metavar="N", help="the proxy's own processes (%(default)s)")
    serving.add_arguments(parser)
    ascend = parser.add_argument_group("as in vllm-ascend's example proxy")
    for role in ("prefiller", "decoder"):
        ascend.add_argument(f"--{role}-hosts", nargs="+", default=[], metavar="HOST")
        ascend.add_argument(f"--{role}-ports", nargs="+", default=[], metavar="PORT")


async def run(args: argparse.Namespace) -> None:
    with serving.observed(args, (args.host, args.port)) as announce:
        settings, task = _proxy(args)._settings, asyncio.current_task()
        assert task
        size = whole_number(args.workers, "--workers", 1, MAX_PROCESSES)
        team = Supervisor(size, functools.partial(_follow, settings, args.log_level)) if size > 1 else Team()
        service = Service(settings, team)
        _set_up_process()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            async with service.lead(parse_address((args.host, args.port))) as url:
                announce(url)
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    if task.uncancel():  # A second signal has come. After just one, the proxy drains.
                        raise


async def _follow(settings: Settings, log_level: str, seat: Seat) -> None:
    serving.set_up_logging(log_level)
    service = Service(settings, Team(seat.size, seat.number, seat.memory))
    _set_up_process()
    await service.follow(seat)


def _proxy(args: argparse.Namespace) -> Proxy:
    given = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    for name, variable in _FROM_ENVIRONMENT.items():
        if name not in given:
            given[name] = check_token(os.environ.get(variable), variable)
    workers = _workers(args)
    if not ((workers[0] or args.prefill_optional) and workers[1]) and not args.registry:
        log.warning("it needs workers of both roles, and answers 503 until /instances/add has given it them")
    return Proxy(*workers, flow=args.flow, prefill_optional=args.prefill_optional, **given)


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
            prefill[-1] += f"{'&' if '?' in prefill[-1] else '?'}bootstrap_port={word}"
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


def _set_up_process() -> None:
    if any(os.environ.get(name) for name in _OTLP_ENDPOINTS):
        _export_spans()
    # Allow for many streams: each takes two descriptors, and makes many short-lived objects.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    gc.set_threshold(20_000)


def _export_spans() -> None:
    """OpenTelemetry reads the rest of its own variables."""
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        return log.warning("an OTLP endpoint is set, but the proxy adds no spans without kvflow[otel]")
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):  # Or its launcher has set one.
        name = os.environ.get("OTEL_SERVICE_NAME", "kvflow-proxy")
        provider = TracerProvider(resource=Resource.create({"service.name": name}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
