"""Runs the queries of docs/operations.md, which are ratios of rates, on what two scrapes gave."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

PAGE = Path(__file__).parents[3] / "docs" / "operations.md"
_RATE = r"sum\(rate\(([\w:]+)(?:\{(.*?)\})?\[5m\]\)\)"


def documented(metric):
    """The one query that begins with that metric."""
    [query] = re.findall(rf"```promql\n(sum\(rate\({metric}\b.*?)\n```", PAGE.read_text(), re.DOTALL)
    return query


def evaluate(query, before, after):
    *above, name, selector = re.fullmatch(rf"{_RATE}\s*/ {_RATE}", query).groups("")
    grown = [_sum(after, *each) - _sum(before, *each) for each in (above, (name, selector))]
    return grown[0] / grown[1]


def _sum(scrape, name, selector):
    wanted = dict(re.findall(r'(\w+)="(.*?)"', selector)).items()
    samples = (sample for family in text_string_to_metric_families(scrape) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and each.labels.items() >= wanted)
