"""`install()` cannot be undone, so each case is a program of its own."""

import subprocess
import sys
import textwrap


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
