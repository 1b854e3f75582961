"""The distributions of this checkout, and a user who has nothing else.

The installs run outside the checkout, as `nobody` under root, in a mount namespace that hides libibverbs and
libascendcl.
"""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import require

CHECKOUT = Path(__file__).parents[2]
# Covers each library, then becomes the user. The mounts exist only for this command.
HIDE = 'for library in $HIDDEN; do mount --bind /dev/null "$library"; done; exec "$@"'


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def vendor_libraries():
    listed = run(shutil.which("ldconfig", path="/sbin:/usr/sbin"), "-p").splitlines()
    return {
        os.path.realpath(line.split()[-1])
        for line in listed
        if "libibverbs." in line or "libascendcl." in line
    }


class User:
    """Not root, in a home outside the checkout, on a machine with no verbs or CANN."""

    def __init__(self, home):
        self.home = home
        passed_on = ("PIP_", "SSL_", "REQUESTS_", "HTTP", "http", "NO_PROXY", "no_proxy", "CC", "CXX")
        self._environment = {name: value for name, value in os.environ.items() if name.startswith(passed_on)}
        self._environment |= {"HOME": str(home), "PATH": os.defpath, "HIDDEN": " ".join(vendor_libraries())}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._ids = nobody.pw_uid, nobody.pw_gid
            private = ["unshare", "--mount"]
            become = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
        else:
            self._ids = os.getuid(), os.getgid()
            private = ["unshare", "--map-root-user", "--mount"]
            become = ["unshare", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"]
        os.chown(home, *self._ids)
        # The first program after the change is still looked up with root's rights, so that is only `env`.
        self._prefix = [*private, "sh", "-ec", HIDE, "sh", *become, "env"]
        require(self._succeeds("true"), "private mount namespaces are not allowed")

    def run(self, *command):
        return run(*self._prefix, *command, cwd=self.home, env=self._environment)

    def give(self, path):
        """Copy a file or a folder into the home."""
        run("cp", "-r", path, self.home)
        run("chown", "-R", "{}:{}".format(*self._ids), self.home / path.name)
        return self.home / path.name

    def install(self, requirement):
        same = f"import ensurepip, sys; assert sys.version_info[:2] == {sys.version_info[:2]}"
        candidates = os.path.realpath(sys.executable), "/usr/bin/python3"
        python = next((path for path in candidates if self._succeeds(path, "-c", same)), None)
        require(python, f"the user can run none of {candidates} as this version of Python, with venv")
        self.run(python, "-m", "venv", "venv")
        self.run("venv/bin/pip", "install", requirement)

    def assert_bare_and_working(self):
        self.run("venv/bin/python", self.give(Path(__file__).with_name("bare.py")))
        assert self.run("venv/bin/kvflow", "--version") == run(sys.executable, "-m", "kvflow", "--version")
        assert self.run("venv/bin/kvflow", "demo").count("checked") >= 4

    def _succeeds(self, *command):
        try:
            self.run(*command)
        except AssertionError:
            return False
        return True


@pytest.fixture
def user():
    # Not under `tmp_path`, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="kvflow-home-") as home:
        yield User(Path(home))


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A clone that has the checkout's uncommitted work, and nothing that a build has left there."""
    copy = tmp_path_factory.mktemp("source") / "kvflow"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    ).splitlines():
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "Copy the checkout"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run("git", "clone", repository, folder / "clone")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, folder / "clone")
    [built] = folder.glob("*.tar.gz")
    return built


@pytest.fixture(scope="session")
def wheel(sdist):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=sdist.parent)
    [built] = sdist.parent.glob("*.whl")
    return built
