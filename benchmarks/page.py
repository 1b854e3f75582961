"""Rewrites the documents' tables and the chart: `python -m benchmarks.page RESULTS.json...`."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import chart, report, tables
from benchmarks.environment import PACKAGE
from benchmarks.record import Record

PAGES = PACKAGE.parent / "README.md", PACKAGE.parent / "docs" / "performance.md"
MARKED = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.S)
_CHART = PACKAGE.parent / "docs" / "bandwidth.svg"


def rewrite(text: str, record: Record) -> str:
    def table(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        try:
            made = tables.TABLES[name](record=record)
        except KeyError as missing:
            print(f"The table {name} stays as it is: the results lack {missing}.")
            return match[0]
        return f"{start}{made}\n{end}"

    return MARKED.sub(table, text)


def main(paths: Sequence[str]) -> None:
    try:
        documents = [json.loads(Path(path).read_text()) for path in paths]
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read the results: {error}")
    publish(documents)


def publish(documents: Sequence[Mapping[str, Any]]) -> None:
    if not documents or any(document["smoke"] for document in documents):
        sys.exit("Give the JSON of one or more runs without --smoke.")
    if any(document["machine"].get("gpu") == report.STAND_IN for document in documents):
        sys.exit("A run on the stand-in for libcuda gives no figures.")
    record = Record(documents)
    for result in record.results:
        if result.failed:
            print(f"{result.workload} failed on {result.row} in some run: {result.figures['error']}")
    for page in PAGES:
        page.write_text(rewrite(page.read_text(), record))
    try:
        chart.draw(record, _CHART)
    except KeyError as missing:
        print(f"The chart stays as it is: the results lack {missing}.")
    except ModuleNotFoundError as error:
        sys.exit(f"The chart needs the bench extra: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
