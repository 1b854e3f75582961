from support import LOOPS


def pytest_asyncio_loop_factories(config, item):
    """Those that take thousands of connections or a GiB run once."""
    once = item.path.name in ("test_registry.py", "test_groups.py") and item.get_closest_marker("heavy")
    return {"uvloop": LOOPS["uvloop"]} if once else LOOPS
