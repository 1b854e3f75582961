"""Entry point of `python -m benchmarks`."""

import signal
import sys

from benchmarks import environment, report, targets
from benchmarks.measure import measure
from benchmarks.results import medians
from benchmarks.settings import parse_settings


def main() -> int:
    settings = parse_settings()
    environment.CACHE.mkdir(parents=True, exist_ok=True)
    if any(row.third_party for row in settings.rows) and not settings.isolated:
        environment.install_peers()
        environment.restart_on_loopback()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding ends the workers

    machine = environment.describe_machine()
    out = sys.stderr if settings.json else sys.stdout
    results = []
    for run in range(1, settings.runs + 1):
        print(f"Run {run} of {settings.runs}", file=out, flush=True)
        for result in measure(settings):
            results.append(result)
            print(report.line(result), file=out, flush=True)
    results = medians(results)
    if settings.runs > 1:
        print(f"\nMedians of {settings.runs} runs", *map(report.line, results), sep="\n", file=out)

    checks = targets.evaluate(results)
    if checks:
        print(f"\n{report.table(checks)}", file=out)
    if settings.smoke:
        print("\nThese were --smoke sizes: the figures and verdicts say nothing about speed.", file=out)
    if settings.json:
        print(report.as_json(machine, settings, results, checks))
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    sys.exit(main())
