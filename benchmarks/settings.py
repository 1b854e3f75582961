"""The command line."""

import argparse
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import traces
from benchmarks.environment import CACHE
from benchmarks.rows import ON_GPU, PLAIN, ROWS, Row
from benchmarks.sizes import FULL, SMOKE, Sizes
from benchmarks.suites import SUITES
from benchmarks.workloads import WORKLOADS
from kvflow.cli.harness.mirror import DEVICES, parse_device


@dataclass(frozen=True)
class Settings:
    rows: list[Row]  # each with only its chosen workloads
    options: dict[str, str]
    sizes: Sizes
    runs: int
    smoke: bool
    json: bool
    output: Path | None
    page: bool
    isolated: bool


def parse_settings() -> Settings:
    parser = _parser()
    args = parser.parse_args()
    options = dict(args.option)
    if (on_gpu := args.device.startswith("cuda")) and not (args.suite or args.rows):
        args.suite = "cuda"
    if args.page and not (args.suite or args.rows):
        args.suite = "page"
    if not (rows := _rows(args)):
        parser.error("none of those rows has any of those workloads")
    if not on_gpu and (needy := [row.name for row in rows if row.name in ON_GPU]):
        parser.error(f"{needy[0]} needs --device cuda:N")
    if args.device != "cpu":
        if not all(row.name.startswith("kvflow") or row.name in ON_GPU for row in rows):
            parser.error("only kvflow's rows and the cuda suite's take --device; choose them with --rows")
        options["device"] = args.device
    if args.disk:
        options["disk"] = args.disk
    if args.page and args.smoke:
        parser.error("--smoke gives no figures for --page")
    needs_trace = args.page and any("routing" in row.workloads for row in rows)
    if needs_trace and traces.CONVERSATIONS not in (trace.name for trace in args.trace):
        parser.error(f"--page needs --trace {traces.CONVERSATIONS}.jsonl; see docs/benchmarks.md")
    sizes = SMOKE if args.smoke else FULL
    rounds = args.rounds or min(sizes.rounds, (args.suite and SUITES[args.suite].rounds) or sizes.rounds)
    return Settings(
        rows=[row.with_options(**options) for row in rows],
        options=options,
        sizes=replace(sizes, rounds=rounds, fault_timeout=args.patience, traces=tuple(args.trace)),
        runs=args.runs,
        smoke=args.smoke,
        json=args.json,
        output=args.output,
        page=args.page,
        isolated=args.isolated,
    )


def _rows(args: argparse.Namespace) -> list[Row]:
    def chosen(row: str, workload: str) -> bool:
        return workload in args.workloads and (not args.suite or (row, workload) in SUITES[args.suite].work)

    rows = (
        replace(ROWS[name], workloads=tuple(each for each in ROWS[name].workloads if chosen(name, each)))
        for name in args.rows or (ROWS if args.suite else PLAIN)
    )
    return [row for row in rows if row.workloads]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure kvflow, its peers and this machine's limits on identical work.",
    )
    add = parser.add_argument
    add("--suite", choices=SUITES, help="a named choice of rows and workloads, which the next two narrow")
    add(
        "--rows",
        type=_names(ROWS),
        help=f"a comma-separated choice of {', '.join(ROWS)}; kvflow picks several, and so does @one-core",
    )
    add(
        "--workloads",
        type=_names(WORKLOADS),
        default=[name for name in WORKLOADS if name != "faults"],
        help=f"a comma-separated choice of {', '.join(WORKLOADS)} (default: all but faults)",
    )
    add("--runs", type=_positive, default=1, help="repeat it all in fresh processes and take medians")
    add("--rounds", type=_positive, help=f"the most timed rounds in a run (default: {FULL.rounds})")
    add(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for every row: thp=0 turns huge pages off, loop=asyncio runs kvflow on asyncio's own loop, "
        "and progress=both gives both NIXL agents a progress thread",
    )
    add(
        "--patience",
        type=float,
        default=FULL.fault_timeout,
        help="faults: seconds until a call is cancelled (default: %(default)s)",
    )
    add(
        "--device",
        type=parse_device,
        default="cpu",
        help=f"where kvflow's pools lie: {DEVICES}; a GPU makes the cuda suite the default",
    )
    add("--disk", type=_folder, metavar="FOLDER", help=f"on the disk to measure (default: {CACHE})")
    add(
        "--trace",
        type=_trace,
        action="append",
        default=[],
        metavar="PATH",
        help="requests as JSON lines: for replay beside the seeded ones, and for routing in their place",
    )
    add(
        "--page",
        action="store_true",
        help="rewrite the tables of docs/performance.md that this run fills; the default suite is then page",
    )
    add("--output", type=_file, metavar="FILE", help="keep the JSON there, up to date after each result")
    add("--smoke", action="store_true", help="tiny sizes, to see that everything runs")
    add("--json", action="store_true", help="JSON on stdout, the tables on stderr")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)  # set by restart_on_loopback
    return parser


def _picks(word: str, name: str) -> bool:
    if word.startswith("@"):
        return name.endswith(word)
    return word == name or (word == name.partition("-")[0] and name in PLAIN)


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = []
        for word in text.split(","):
            matches = [name for name in known if _picks(word, name)]
            if not matches:
                raise argparse.ArgumentTypeError(f"{word!r} is not among {', '.join(known)}")
            chosen += matches
        return list(dict.fromkeys(chosen))

    return parse


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _folder(text: str) -> str:
    if not (os.path.isdir(text) and os.access(text, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder that can be written")
    return os.path.abspath(text)


def _file(text: str) -> Path:
    _folder(str(Path(text).parent))
    if Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder")
    return Path(text)


def _trace(text: str) -> traces.Trace:
    try:
        return traces.read(Path(text))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot replay {text!r}: {error}") from None


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
