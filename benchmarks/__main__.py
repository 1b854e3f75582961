"""Entry point of `python -m benchmarks`."""

import json
import signal
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import environment, page, report, targets
from benchmarks.measure import measure
from benchmarks.results import Result, medians
from benchmarks.settings import parse_settings
from benchmarks.workloads import sglang
from kvflow import DeviceError
from kvflow.cli.machine import describe


def main() -> int:
    settings = parse_settings()
    environment.CACHE.mkdir(parents=True, exist_ok=True)
    if any("sglang" in row.workloads for row in settings.rows):
        sglang.install()
    if any(row.third_party for row in settings.rows) and not settings.isolated:
        environment.install_peers()
        environment.restart_on_loopback()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding ends the workers

    try:
        machine = describe(settings.options.get("device", "cpu"))
    except DeviceError as error:
        sys.exit(str(error))
    out = sys.stderr if settings.json else sys.stdout
    if machine["gpu"]:
        print(f"On {machine['device']}: {machine['gpu']}", file=out)
    for row in settings.rows:
        if kinds := row.options.get("ipc"):
            print(f"{row.name} runs with KVFLOW_CUDA_IPC={kinds}, which is not kvflow's default", file=out)
    runs: list[list[Result]] = []
    for run in range(1, settings.runs + 1):
        print(f"Run {run} of {settings.runs}", file=out, flush=True)
        start = time.monotonic()
        runs.append([])
        for result in measure(settings):
            runs[-1].append(result)
            if settings.output:
                _save(report.as_json(machine, settings, runs), settings.output)
            print(report.line(result), file=out, flush=True)
        print(f"That took {time.monotonic() - start:.0f} s", file=out)
    results = medians(result for each in runs for result in each)
    if settings.runs > 1:
        print(f"\nMedians of {settings.runs} runs", *map(report.line, results), sep="\n", file=out)

    checks = targets.evaluate(results)
    if checks:
        print(f"\n{report.table(checks)}", file=out)
    if settings.smoke:
        print("\nThese were --smoke sizes: the figures and verdicts say nothing about speed.", file=out)
    if machine["gpu"] == report.STAND_IN:
        print("\nThat was no GPU: the bytes were checked, but the times and verdicts mean nothing.", file=out)
    document = report.as_json(machine, settings, runs)
    if settings.json:
        print(document)
    if settings.page:
        with redirect_stdout(out):
            page.publish([json.loads(document)])
    return int(any(result.failed for result in results))


def _save(document: str, path: Path) -> None:
    """An interruption leaves the last whole document."""
    (draft := path.with_name(f"{path.name}.new")).write_text(document)
    draft.replace(path)


if __name__ == "__main__":
    sys.exit(main())
