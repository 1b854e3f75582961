"""The command line."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from benchmarks.rows import LIMITS, ROWS, Row
from benchmarks.sizes import FULL, SMOKE, Sizes
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Settings:
    rows: list[Row]
    limits: bool
    workloads: list[str]
    options: dict[str, str]
    sizes: Sizes
    runs: int
    smoke: bool
    json: bool
    isolated: bool


def parse_settings() -> Settings:
    parser = _parser()
    args = parser.parse_args()
    options = dict(args.option)
    if args.device != "cpu":
        if not all(name.startswith("kvflow") for name in args.rows):
            parser.error("only kvflow's rows take --device; choose them with --rows")
        options["device"] = args.device
    sizes = SMOKE if args.smoke else FULL
    return Settings(
        rows=[ROWS[name].with_options(**options) for name in args.rows if name != LIMITS],
        limits=LIMITS in args.rows,
        workloads=args.workloads,
        options=options,
        sizes=replace(sizes, rounds=args.rounds or sizes.rounds, patience=args.patience),
        runs=args.runs,
        smoke=args.smoke,
        json=args.json,
        isolated=args.isolated,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure kvflow, its peers and this machine's limits on identical work.",
    )
    add = parser.add_argument
    rows = [*ROWS, LIMITS]
    add(
        "--rows",
        type=_names(rows),
        default=[name for name in rows if not _by_name_only(name)],
        help=f"a comma-separated choice of {', '.join(rows)}; a prefix such as kvflow picks several",
    )
    add(
        "--workloads",
        type=_names(WORKLOADS),
        default=[name for name in WORKLOADS if name != "faults"],
        help=f"a comma-separated choice of {', '.join(WORKLOADS)} (default: all but faults)",
    )
    add("--runs", type=_positive, default=1, help="repeat it all in fresh processes and take medians")
    add("--rounds", type=_positive, help=f"timed rounds in a run, after a warm-up (default: {FULL.rounds})")
    add(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for every row: thp=0, loop=asyncio, progress=both",
    )
    add(
        "--patience",
        type=float,
        default=FULL.patience,
        help="faults: seconds until a call is cancelled (default: %(default)s)",
    )
    add("--device", default="cpu", help="where kvflow's pools lie: cpu, or npu:N, which needs torch_npu")
    add("--smoke", action="store_true", help="tiny sizes, to see that everything runs")
    add("--json", action="store_true", help="JSON on stdout, the tables on stderr")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)  # set by restart_on_loopback
    return parser


def _by_name_only(name: str) -> bool:
    return name in ROWS and ROWS[name].by_name_only


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = []
        for word in text.split(","):
            matches = [
                name
                for name in known
                if word == name or (word == name.partition("-")[0] and not _by_name_only(name))
            ]
            if not matches:
                raise argparse.ArgumentTypeError(f"{word!r} is not among {', '.join(known)}")
            chosen += matches
        return list(dict.fromkeys(chosen))

    return parse


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
