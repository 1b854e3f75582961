"""The table of limits, as docs/limits.md states it."""

import re
from pathlib import Path

from kvflow._util.sizes import nbytes_of

ROOT = Path(__file__).parents[2]


def stated():
    """Each row's figures, by its name."""
    page = (ROOT / "docs/limits.md").read_text().partition("\n## ")[0]
    rows = [line.split("|")[2:4] for line in page.splitlines() if line.startswith("|")][2:]
    return {
        what.strip(): [
            nbytes_of(figure.replace(",", ""), what) for figure in re.findall(r"\d[\d,]*(?: [KMG]iB)?", limit)
        ]
        for what, limit in rows
    }


LIMITS = stated()


def most(what):
    return LIMITS[what][0]
