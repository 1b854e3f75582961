"""A whole serving stack on a CPU: `kvflow proxy`, two SGLang servers that hand KV over, and a store.

It runs until Ctrl-C. Its first run installs SGLang in .venv-sglang (2 GB), and downloads the model (270 MB).
HiCache needs g++ and OpenSSL's headers. Plain torch stands in for SGLang's kernels, so it is slow.
"""

import argparse
from pathlib import Path

from common import sglang
from common.demo import run, show
from common.stack import Stack


def serve(port: int, logs: Path) -> None:
    sglang.install()
    print(f"Starting, which takes a minute or two. The logs are in {logs}", flush=True)
    with Stack(logs) as stack:
        registry = stack.store("512MiB")
        print(f"registry: {registry}", flush=True)
        prefill = sglang.prefill(stack, "--chunked-prefill-size", "64", *sglang.hicache(registry))
        decode = sglang.decode(stack)
        show(prefill.server, decode, sglang.proxy(stack, prefill, decode, port))


if __name__ == "__main__":
    run(serve, argparse.ArgumentParser(description=__doc__))
