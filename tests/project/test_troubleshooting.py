"""The messages and metrics that the operator's pages quote are the code's own."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOLE = "\0"


def python_texts(path):
    """Each text, with a hole where a value is formatted into it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else HOLE for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    package = ROOT / "kvflow"
    texts = [text for path in package.rglob("*.py") for text in python_texts(path)]
    texts += [path.read_text() for path in package.glob("_native/*/**/*") if path.suffix in (".h", ".cpp")]
    source = re.sub(r"%[srdg]", HOLE, "\n".join(texts))
    spans = re.findall(r"`([^`\n]+)`", (ROOT / "docs/troubleshooting.md").read_text())
    messages = [span for span in spans if span.count(" ") >= 2]
    assert messages
    patterns = {text: re.escape(text.strip(". ")).replace(re.escape("..."), HOLE) for text in messages}
    assert [text for text, pattern in patterns.items() if not re.search(pattern, source)] == []


@pytest.mark.parametrize("page", ["sizing", "troubleshooting", "upgrading"])
def test_each_metric_that_a_page_names_is_in_the_reference(page):
    """Other tests hold that reference to the code."""
    listed = re.findall(r"^\| `([\w:]+)` \|", (ROOT / "docs/operations.md").read_text(), re.M)
    named = re.findall(r"`(vllm:kvflow_\w+|kvflow_\w+)`", (ROOT / f"docs/{page}.md").read_text())
    assert named
    assert [name for name in named if name.removeprefix("kvflow_") not in listed] == []
