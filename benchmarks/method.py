"""The modules of `kvflow/cli/bench/method/`, loaded without kvflow, which the peers' environment lacks."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "kvflow" / "cli" / "bench" / "method")]
