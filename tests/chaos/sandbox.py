"""Namespaces for a whole run. However it ends, the kernel takes its processes, networks and files with it."""

import os
import subprocess
import sys

_INSIDE = "KVFLOW_CHAOS_SANDBOX"
_SCRATCH = "/dev/shm"


def inside():
    return _INSIDE in os.environ and os.getpid() == 1


def rerun():
    """Run this program again as the first process of new namespaces, and give its exit status."""
    as_root = [] if "RDMA_VM" in os.environ else ["--map-root-user"]  # The guest's chroot rules that out.
    command = ["setpriv", "--pdeathsig", "KILL", "unshare", *as_root, "--net", "--pid", "--mount-proc"]
    command += ["--kill-child", "sh", "-c", f'mount -t tmpfs scratch {_SCRATCH} && exec "$@"', "sh"]
    environment = os.environ | {
        _INSIDE: "1",
        "TMPDIR": _SCRATCH,
        "PATH": f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin",
        "KVFLOW_SECRET": "chaos",
        "OPENBLAS_NUM_THREADS": "1",
    }
    program = [sys.executable, *sys.orig_argv[1:]]
    try:
        return subprocess.run(command + program, env=environment, start_new_session=True).returncode
    except KeyboardInterrupt:
        return 130
