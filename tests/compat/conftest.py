from support import LOOPS


def pytest_asyncio_loop_factories(config, item):
    """The layers block, and run loops of their own, so one kind is enough for the test's."""
    return {"uvloop": LOOPS["uvloop"]}
