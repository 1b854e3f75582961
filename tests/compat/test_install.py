"""`install()` cannot be undone, so each case is a program of its own."""

import subprocess
import sys
import textwrap

import pytest

from .originals import on_original


def run(program, directory=None):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], cwd=directory, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_original_names_give_the_very_same_modules(tmp_path):
    (tmp_path / "llm_datadist.py").write_text("raise SystemExit('the original was imported')")
    program = """
        import importlib.util, sys
        import kvflow.compat

        kvflow.compat.install()
        kvflow.compat.install()
        from mooncake.store import MooncakeDistributedStore
        from memfabric_hybrid import shm
        import mooncake.engine

        for name in "llm_datadist memcache_hybrid memfabric_hybrid mooncake mooncake.engine".split():
            layer = importlib.import_module(f"kvflow.compat.{name}")
            assert importlib.import_module(name) is layer and layer.__spec__.name == layer.__name__
        assert mooncake.store.MooncakeDistributedStore is MooncakeDistributedStore
        assert shm is kvflow.compat.memfabric_hybrid.shm
        assert "torch" not in sys.modules
        assert importlib.util.find_spec("mooncake.ep") is None
        try:
            import mooncake.ep
        except ModuleNotFoundError as error:
            print(error)
    """
    assert run(program, tmp_path) == "No module named 'mooncake.ep'\n"


def test_it_is_never_automatic_and_never_mixes_with_an_original(tmp_path):
    (tmp_path / "mooncake.py").write_text("original = True")
    program = """
        import kvflow.compat.mooncake.store
        import mooncake

        assert mooncake.original
        try:
            kvflow.compat.install()
        except kvflow.InvalidArgumentError as error:
            print(error)
    """
    assert run(program, tmp_path).startswith("mooncake is already imported")


ORIGINALS = {
    "mooncake/__init__.py": "from mooncake.store import MooncakeDistributedStore",
    "mooncake/store.py": "raise SystemExit('the original was imported')",
    "mooncake/allocator.py": "from . import pg",
    "mooncake/pg/__init__.py": "from .groups import NAME",
    "mooncake/pg/groups.py": "NAME = 'groups'",
    "memfabric_hybrid/__init__.py": (
        "from memfabric_hybrid.tools import offload\n"
        "bm, TransferEngine = [], None\n"
        "def initialize(flags): bm.append(flags); return 0"
    ),
    "memfabric_hybrid/tools.py": "offload = 'kernels'",
    "memfabric_hybrid/scan.py": "from .tools import offload",
    "memcache_hybrid/__init__.py": "raise OSError('no driver')",
    "memcache_hybrid/election.py": "",
}


def test_the_rest_of_an_installed_original_stays_importable(tmp_path):
    for name, text in ORIGINALS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    program = """
        import importlib.resources
        import kvflow.compat

        kvflow.compat.install()
        import memcache_hybrid, memfabric_hybrid, mooncake.allocator

        assert mooncake.pg.NAME == "groups" and (importlib.resources.files("mooncake") / "pg").is_dir()
        assert memfabric_hybrid.initialize(7) == 0
        from memfabric_hybrid import TransferEngine, bm, offload, scan

        assert (bm, offload, scan.offload) == ([7], "kernels", "kernels")
        for ours in mooncake.MooncakeDistributedStore, TransferEngine, memcache_hybrid.KeyInfo:
            assert ours.__module__.startswith("kvflow.compat.")
        try:
            import memcache_hybrid.election
        except OSError as error:
            print(error)
    """
    assert run(program, tmp_path) == "no driver\n"


def use_the_wheel():
    import kvflow.compat

    kvflow.compat.install()
    import memfabric_hybrid
    from memfabric_hybrid import bm, env_utils, offload

    found = memfabric_hybrid.TransferEngine, bm.BmConfig, offload.sparse_copy
    return [each.__module__.startswith("kvflow") for each in found], env_utils.__name__


@pytest.mark.heavy
def test_memfabrics_own_bm_and_offload_are_imported_beside_the_layer():
    assert on_original("memfabric_hybrid", use_the_wheel) == (
        [True, False, False],
        "memfabric_hybrid.env_utils",
    )
