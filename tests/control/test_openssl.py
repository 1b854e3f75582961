"""kvflow loads whichever libssl the host has, and says so if it has none."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import declarations, require

import kvflow

ROOT = Path(__file__).parents[2]
LIBRARIES = "libssl.so.4", "libssl.so.3", "libssl.so.1.1"
SECRET = "correct horse battery staple"
PULL = """
import asyncio, sys, kvflow, kvflow._native
async def main():
    async with kvflow.Engine(transports="tcp") as engine:
        peer, memory = await engine.link(sys.argv[1]), bytearray(1 << 20)
        region = engine.register_region("text", memory)
        await engine.read(await peer.region("text"), region, [(0, 0, 1 << 20)])
        print(memory == b"text" * (1 << 18), peer.encrypted and kvflow._native.openssl_version())
asyncio.run(main())
"""


@pytest.fixture
def pull(tmp_path):
    """Reads from an engine here, in a process that can load no libssl but those linked into `tmp_path`."""

    def run(encrypt):
        for name in LIBRARIES:
            if not (tmp_path / name).exists():
                (tmp_path / name).write_text("no library")
        settings = {"LD_LIBRARY_PATH": str(tmp_path), "KVFLOW_ENCRYPT": encrypt, "KVFLOW_SECRET": SECRET}
        command = [sys.executable, "-c", PULL, engine.address]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    with kvflow.blocking.Engine(listen="127.0.0.1:0", secret=SECRET) as engine:
        engine.register_region("text", bytearray(b"text" * (1 << 18)), access="r")
        yield run


def test_with_no_libssl_a_link_that_should_be_encrypted_is_refused(pull):
    assert pull("off").stdout == "True False\n"
    refused = pull("always")
    assert not refused.stdout
    assert "encryption needs OpenSSL 1.1.1, 3 or 4" in refused.stderr.splitlines()[-1]


@pytest.mark.heavy
@pytest.mark.timeout(600)  # may download it
@pytest.mark.parametrize("version", ["1.1.1", "3.6", "4.0"])
def test_each_release_of_openssl_links_with_this_hosts(pull, tmp_path, version):
    require(shutil.which("micromamba"), "micromamba is not installed")
    if not (prefix := ROOT / "build" / f"openssl-{version}").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix", prefix]
        subprocess.run([*create, f"openssl={version}"], check=True)
    for library in [*prefix.glob("lib/libssl.so.*"), *prefix.glob("lib/libcrypto.so.*")]:
        (tmp_path / library.name).symlink_to(library)
    done = pull("always")
    assert done.stdout.startswith(f"True OpenSSL {version}"), done.stderr


@pytest.mark.heavy
def test_our_declarations_match_openssls_headers():
    require(Path("/usr/include/openssl/ssl.h").exists(), "OpenSSL's headers (libssl-dev) are not installed")

    def complaints(header):
        return declarations.complaints(header, "openssl/ssl.h", flags=["-include", "openssl/err.h"])

    header = (ROOT / "kvflow" / "_native" / "core" / "openssl.h").read_text()
    assert complaints(header) == ""
    for right, wrong in [("kSetTag = 0x11", "kSetTag = 0x12"), ("int(void*, size_t)", "int(void*, int)")]:
        assert "static assertion failed" in complaints(header.replace(right, wrong)), wrong
