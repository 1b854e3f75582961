"""What Prometheus sees of the hixl transport, and of its fallback."""

import pytest
from support import LARGE, any_transport, eventually, hixl

from .test_metrics import Scraper


@pytest.mark.standin
@pytest.mark.parametrize(("transport", "memory", "block_nbytes"), [("hixl", "npu/npu", LARGE)])
async def test_its_bytes_its_links_and_its_retired_buffers_are_shown(pair):
    near = Scraper(pair.engine)
    moved = await pair.pull([0], [1])
    assert near("transferred_bytes_total", transport="hixl") == moved.nbytes
    assert near("links", transport="hixl") == near("links") == 1
    assert 'kvflow_hixl_retired_bytes{engine="near"} 0.0' in near.text()

    hixl.fail_reads(1 << 30)  # Or the path would be dialed again, and come back.
    await pair.pull([0], [1])
    assert near("transferred_bytes_total", transport="tcp") == moved.nbytes
    assert near("hixl_retired_bytes") == pair.engine.stats()["hixl_retired_nbytes"] > 0
    await eventually(lambda: near("links", transport="tcp") == near("links") == 1)
    await pair.engine.close()
    assert "hixl_retired_bytes" not in near.text()


@any_transport
async def test_an_engine_without_it_has_no_such_series_to_take_a_lock_for(lab):
    assert "hixl_retired_bytes" not in Scraper((await lab.near()).engine).text()
