"""Rewrites the documents' tables and the chart: `python -m benchmarks.page RESULTS.json...`."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.environment import PACKAGE
from benchmarks.record import Record

PAGES = PACKAGE.parent / "README.md", PACKAGE.parent / "docs" / "performance.md"
MARKED = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.S)
_CHART = PACKAGE.parent / "docs" / "bandwidth.svg"


def make_tables(record: Record) -> dict[str, str]:
    made = {}
    for name, make in tables.TABLES.items():
        try:
            made[name] = make(record=record)
        except KeyError as missing:
            print(f"The table {name} stays as it is: the results lack {missing}.")
    if made.keys() == tables.TABLES.keys():
        made["missed"] = tables.missed(record)
    else:
        print("The table missed stays as it is: it covers all the others.")
    return made


def rewrite(text: str, made: Mapping[str, str]) -> str:
    return MARKED.sub(lambda m: f"{m[1]}{made[m[2]]}\n{m[3]}" if m[2] in made else m[0], text)


def main(paths: Sequence[str]) -> None:
    try:
        documents = [json.loads(Path(path).read_text()) for path in paths]
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read the results: {error}")
    if not documents or any(document["smoke"] for document in documents):
        sys.exit("Give the --json output of one or more runs without --smoke.")
    record = Record(documents)
    for result in record.results:
        if result.failed:
            print(f"{result.workload} failed on {result.row} in some run: {result.figures['error']}")
    made = make_tables(record)
    for page in PAGES:
        page.write_text(rewrite(page.read_text(), made))
    try:
        chart.draw(record, _CHART)
    except KeyError as missing:
        print(f"The chart stays as it is: the results lack {missing}.")
    except ModuleNotFoundError as error:
        sys.exit(f"The chart needs the bench extra: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
