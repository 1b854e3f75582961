"""The Dockerfile's instructions, carried out with no container engine. A fresh Debian stands for BASE.

It needs root, debootstrap and the network, and runs only when it is named: see `make test-deploy-slow`.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import require

from .paths import DEPLOY, ROOT

pytestmark = pytest.mark.timeout(3600)

# As in Python's own images, pip installs into /usr/local. It has no compiler.
PACKAGES = "python3-pip,python3-dev,ca-certificates"
MOUNTS = 'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && exec chroot "$@"'
CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"


def run_in(root, user, *command):
    environment = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "PIP_CERT": f"/{CERTIFICATES}"}
    environment |= {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    private = "unshare", "--mount", "--pid", "--fork", "sh", "-c", MOUNTS
    done = subprocess.run(
        [*private, root, f"--userspec={user}", root, *command],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def copy_context(into):
    """The last line of .dockerignore that matches a file, or a folder above it, decides."""
    kept = set()
    for line in re.findall(r"(?m)^[^#\n].*", (ROOT / ".dockerignore").read_text()):
        if line == "*":
            kept.clear()
            continue
        matches = list(ROOT.glob(line.removeprefix("!")))
        files = {file for match in matches for file in (match, *match.rglob("*")) if file.is_file()}
        kept = kept | files if line.startswith("!") else kept - files
    for file in kept:
        (copy := into / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)


def build(base, folder):
    """Give the last stage's files, its user and its command."""
    stages = {}
    for line in re.findall(r"(?m)^[A-Z].*", (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")):
        match line.split():
            case ["ARG", _] | ["ENTRYPOINT", "[]"]:
                pass
            case ["FROM", "${BASE}", *naming]:
                root = stages[naming[-1] if naming else "image"] = folder / f"stage-{len(stages)}"
                subprocess.run(["cp", "--archive", base, root], check=True)
            case ["USER", user]:
                pass
            case ["RUN", *_]:
                run_in(root, user, "sh", "-c", line.removeprefix("RUN "))
            case ["COPY", ".", target]:
                copy_context(root / target.lstrip("/"))
            case ["COPY", stage, source, target]:
                shutil.copytree(
                    stages[stage.removeprefix("--from=")] / source.lstrip("/"), root / target.lstrip("/")
                )
            case ["CMD", *_]:
                command = json.loads(line.removeprefix("CMD "))
            case _:
                raise NotImplementedError(line)
    return root, user, command


def test_the_image_has_a_working_kvflow_with_its_libraries_and_no_compiler(tmp_path):
    require(os.geteuid() == 0 and shutil.which("debootstrap"), "it needs root and debootstrap")
    base = tmp_path / "base"
    subprocess.run(
        ["debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", base],
        check=True,
        capture_output=True,
    )
    next(base.glob("usr/lib/python3*/EXTERNALLY-MANAGED")).unlink()
    shutil.copy(Path("/", CERTIFICATES), base / CERTIFICATES)  # Whatever this machine trusts, to reach PyPI.

    root, user, command = build(base, tmp_path)
    assert run_in(root, user, "id", "-u") == "2000\n"
    assert "proxy" in run_in(root, user, *command)
    assert run_in(root, user, "kvflow", "demo").count("checked") >= 4
    report = run_in(root, user, "kvflow", "doctor")
    print(report)
    assert re.search(r"(?m)^encryption +ok", report)
    assert re.search(r"(?m)^rdma +(ok|no +there is no RDMA device)", report)  # So the library was found.
    assert not (root / "usr/bin/g++").exists() and not (root / "source").exists()
