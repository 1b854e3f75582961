"""What callers pass to the drop-in APIs."""

import os
from pathlib import Path
from unittest import mock

from kvflow import InvalidArgumentError
from kvflow.compat._endpoints import endpoint_of
from kvflow.compat.llm_datadist._options import _pool_nbytes
from kvflow.compat.llm_datadist._rank_table import rank_addresses
from kvflow.compat.memcache_hybrid._config import LocalConfig, from_file

from .target import check_usable, text_case


@text_case("host", "10.0.0.1:80:npu_0", "::1", "[::1]:1", "tcp6://[::1]:1", "fe80::1%eth0:1")
def peer_name(text):
    check_usable(endpoint_of(text))


@text_case(
    '{"server_list": [{"server_id": "10.0.0.1", "device": [{"rank_id": "0", "device_id": "1"}]},'
    ' {"host_ip": "b", "device": [{"rank_id": 1, "host_port": 7}]}]}'
)
def rank_table(text):
    for place in rank_addresses(text).values():
        check_usable(place)


@text_case('{"memory_size": 1024}')
def pool_option(text):
    assert _pool_nbytes("an option", text) >= 0


@text_case(
    "# a\nock.mmc.client.timeout.seconds = 5\nock.mmc.tls.enable=false",
    raises=(InvalidArgumentError, NotImplementedError),
)
def memcache_file(text):
    with mock.patch.object(Path, "read_text", lambda *_, **__: text), mock.patch.dict(os.environ, FILE="a"):
        assert type(from_file(LocalConfig, "FILE").client_timeout_seconds) is int
