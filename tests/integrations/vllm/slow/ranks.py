"""Talking to one data-parallel rank of a server, and seeing what each has done."""

import contextlib

from prometheus_client.parser import text_string_to_metric_families

from ..clients import answer, idle, scrape

TWO_RANKS = "--data-parallel-size", "2", "--api-server-count", "1"


def on_rank(rank):
    """Fields for `answer` or `tokens`."""
    return {"extra_headers": {"X-Data-Parallel-Rank": str(rank)}}


async def receipt_from(prefill, rank, prompt, salt):
    params = {"do_remote_decode": True}
    [reply] = await answer(prefill, prompt, salt, max_tokens=1, params=params, **on_rank(rank))
    return reply.kv_transfer_params


@contextlib.asynccontextmanager
async def counting_by_rank(server, source):
    """Gives a list that ends up with how many prompt tokens each rank has had from `source` meanwhile."""
    grown, before = [], await _prompt_tokens(server, source)
    yield grown
    await idle(server)
    grown += [total - before[rank] for rank, total in sorted((await _prompt_tokens(server, source)).items())]


async def _prompt_tokens(server, source):
    families = text_string_to_metric_families(await scrape(server))
    return {
        sample.labels["engine"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "vllm:prompt_tokens_by_source_total" and sample.labels["source"] == source
    }
