"""Progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Generator, Sequence

from tqdm import tqdm


def progress(labels: Sequence[str]) -> Generator[None, None, None]:
    """Shows the next label each time that it is advanced."""
    if not sys.stderr.isatty():
        for number, label in enumerate(labels, 1):
            print(f"[{number}/{len(labels)}] {label}", file=sys.stderr, flush=True)
            yield
        return
    layout = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}]"
    with tqdm(total=len(labels), bar_format=layout, leave=False, dynamic_ncols=True) as bar:
        for label in labels:
            bar.set_description_str(label.ljust(max(map(len, labels))))
            yield
            bar.update()
