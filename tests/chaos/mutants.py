"""Shows that the chaos run can fail: takes one safeguard at a time out of a copy of the source.

It passes if the unchanged copy passes, and each mutant gives its finding with one of the seeds.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
COPIED = ["kvflow", "tests/chaos", "tests/support"]
# Some mutants show only when a fault lands in mid-transfer, which one run may not bring about.
SEEDS = range(20)


class Mutant(NamedTuple):
    file: str
    pattern: str  # Must match exactly once.
    replacement: str
    path: str
    finding: str  # A pattern too.


MUTANTS = {
    # A cancelled pull returns while its transfer goes on. A push would give a late read, as in `push-fence`.
    "cancel-fence": Mutant(
        "engine/transfers.py",
        r"( +)await (operations\.finish\(operation\))",
        r"\1from asyncio import shield\n\1await (shield(\2) if prepared[1] is PULL else \2)",
        "tcp",
        "late write",
    ),
    # A reservation ends, or memory is unregistered, while a push is landing there.
    "grant-fence": Mutant(
        "_native/core/receive.cpp", r"\bhold_\.take\(", r"if (false) \g<0>", "tcp", "late write"
    ),
    # A push that is cancelled or times out ends without the peer's word that it has stopped.
    "push-fence": Mutant(
        "_native/core/send.cpp", r"Send::halt\(\) \{", r"\g<0> return;", "local", "late read|wrong bytes"
    ),
    # A reader on one host does not look whether the source still holds on.
    "local-confirmation": Mutant(
        "_native/backends/local/local.cpp",
        r"LocalMover::confirm\([^{;]*\{",
        r"\g<0> return {};",
        "local",
        "wrong bytes",
    ),
    # A puller succeeds with its last byte, and does not wait for the source's word.
    "tcp-confirmation": Mutant(
        "_native/core/receive.cpp", r"\bhave_all_\s*=\s*true;", "return succeed();", "tcp", "wrong bytes"
    ),
    # A store node keeps the room of a put that failed.
    "store-room": Mutant(
        "_native/store/write.cpp", r"if \(.*kWriting\) index_\.remove\(id\);", "", "tcp", "leak"
    ),
    # A node that was away does not apply the removals that it missed.
    "store-catch-up": Mutant("store/catching_up.py", r"node\.ask\(Verb\.APPLY.*", "", "tcp", "removed key"),
    # An offer or a reservation never expires.
    "expiry": Mutant(
        "_native/engine/core.cpp",
        r"(leases_\.open\([^;]*?)\bttl\b",
        r"\g<1>ttl + 1e6",
        "tcp",
        "hang",
    ),
}


def mutated(name):
    mutant = MUTANTS[name]
    text, count = re.subn(mutant.pattern, mutant.replacement, (ROOT / "kvflow" / mutant.file).read_text())
    if count != 1:
        raise LookupError(f"{name} no longer applies: {mutant.pattern} has {count} matches in {mutant.file}")
    return text


def build(copy):
    """Paths are relative, so that ccache knows the files again in another copy."""

    def run(*command):
        subprocess.run(command, cwd=copy, check=True)

    def compiled(source):
        source = source.replace(".pyx", ".cpp")
        run(*compiler, *flags, "-c", source, "-o", f"{source}.o")
        return f"{source}.o"

    [module] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
    compiler = ["ccache", "g++"] if shutil.which("ccache") else ["g++"]
    includes = [f"-I{folder}" for folder in (*module["include-dirs"], sysconfig.get_path("include"))]
    flags = [*module["extra-compile-args"], *includes, "-O1", "-g0", "-fPIC", "-w"]
    for source in module["sources"]:
        if source.endswith(".pyx") and not (copy / source).with_suffix(".cpp").exists():
            run(sys.executable, "-m", "cython", "--cplus", source)
    native = sorted(str(path.relative_to(copy)) for path in copy.glob("kvflow/_native/*/**/*.cpp"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as builders:
        objects = list(builders.map(compiled, [*module["sources"], *native]))
    libraries = [f"-l{name}" for name in module["libraries"]]
    output = module["name"].replace(".", "/") + sysconfig.get_config_var("EXT_SUFFIX")
    run("g++", "-shared", *module["extra-link-args"], *objects, *libraries, "-o", output)


def verdict(copy, path, transfers, seed=0):
    """The last line of a run. From there, `-m` finds the copy's kvflow before the installed one."""
    command = [sys.executable, "-m", "tests.chaos", "--path", path, "--transfers", str(transfers)]
    command += ["--seed", str(seed)]
    command += ["--rounds", str(transfers // 5_000)]  # A leak shows only at the end of one.
    return subprocess.run(command, cwd=copy, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]


def check(copy, texts):
    build(copy)
    passed = True
    for path in sorted({MUTANTS[name].path for name in texts}):
        found = verdict(copy, path, 5_000)
        print(f"unchanged, over {path}: {found}", flush=True)
        passed &= found.startswith("passed")
    for name, text in texts.items():
        mutant = MUTANTS[name]
        file = copy / "kvflow" / mutant.file
        original = file.read_text()
        file.write_text(text)
        build(copy)
        for seed in SEEDS:
            if not (found := verdict(copy, mutant.path, 50_000, seed)).startswith("passed"):
                break
            print(f"{name} got through seed {seed}", flush=True)
        file.write_text(original)
        caught = bool(re.match(f"FAILED: ({mutant.finding}):", found))
        print(
            f"{name} was {'caught' if caught else f'NOT CAUGHT as a {mutant.finding!r}'}: {found}", flush=True
        )
        passed &= caught
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.mutants", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MUTANTS)} (default: all)")
    names = parser.parse_args().names or MUTANTS
    if unknown := set(names) - set(MUTANTS):
        parser.error(f"there is no mutant {min(unknown)!r}")
    texts = {name: mutated(name) for name in names}
    with tempfile.TemporaryDirectory(prefix="kvflow-mutants-") as copy:
        built = shutil.ignore_patterns("__pycache__", "*.so", "binding.cpp")
        for folder in COPIED:
            shutil.copytree(ROOT / folder, Path(copy, folder), ignore=built)
        return 0 if check(Path(copy), texts) else 1


if __name__ == "__main__":
    sys.exit(main())
