"""The sdist, and the wheel that is built from it."""

import email
import re
import subprocess
import sys
import tarfile
import zipfile
from fnmatch import filter as matching
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]


def files_of(repository, *patterns):
    return {str(path.relative_to(repository)) for pattern in patterns for path in repository.glob(pattern)}


def test_the_wheel_runs_the_demo_for_a_bare_user_and_is_typed(user, wheel):
    user.install(user.give(wheel))
    user.assert_bare_and_working()

    program = user.give(Path(__file__).with_name("typed_program.py"))
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", "venv/bin/python", program]
    checked = subprocess.run(mypy, cwd=user.home, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_wheel_holds_the_package_its_types_and_one_extension(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    [extension] = matching(names, "*.so")
    assert names - {extension} == files_of(repository, "kvflow/**/*.py", "kvflow/**/*.pyi", "kvflow/py.typed")


def test_the_sdist_holds_the_sources_and_nothing_built(sdist, repository):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert files_of(repository, "kvflow/**/*.*", "docs/*.md", "README.md") <= names
    generated = {name for name in names if not (repository / name).exists()}
    assert generated - set(matching(names, "kvflow.egg-info/*")) == {"PKG-INFO"}


def test_the_metadata_asks_for_no_torch_and_bounds_each_dependency(wheel):
    with zipfile.ZipFile(wheel) as archive:
        [name] = matching(archive.namelist(), "*.dist-info/METADATA")
        metadata = email.message_from_string(archive.read(name).decode())
    assert (metadata["Name"], metadata["Requires-Python"]) == ("kvflow", ">=3.11")
    assert "Typing :: Typed" in metadata.get_all("Classifier")
    assert metadata["Description-Content-Type"] == "text/markdown"
    always = [needed for needed in metadata.get_all("Requires-Dist") if "extra ==" not in needed]
    assert always
    assert [needed for needed in always if "torch" in needed or ">=" not in needed] == []


def test_the_extension_needs_only_the_c_and_cpp_runtimes(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        extension = archive.extract(*matching(archive.namelist(), "*.so"), tmp_path)
    dynamic = subprocess.check_output(["readelf", "--dynamic", extension], text=True)
    needed = set(re.findall(r"\(NEEDED\).*\[(lib[^.]+)\.so", dynamic))
    # Before glibc 2.34, libdl and libpthread were libraries of their own.
    assert {"libc"} <= needed <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "libstdc++"}
