"""Registry URLs. Nothing here connects."""

import subprocess
import sys
import traceback

import pytest

import kvflow
from kvflow.registry.urls import parse_url

MISTAKES = [
    (2379, "not int"),
    ("", "port"),
    ("localhost", "write tcp://host:port, etcd://host:port"),
    ("tcp://localhost:0", "port"),
    ("tcp://0.0.0.0:1", "wildcard"),
    ("tcp://::1:2379", "brackets"),
    ("tcp://user:hunter2@localhost:1", "tcp://host:port"),
    ("redis://user:hunter2@localhost:1", "unknown scheme 'redis'"),
    ("user:hunter2@etcd://localhost:1", "unknown scheme"),
    ("etcd://", "port"),
    ("etcd://,", "port"),
    ("etcd://localhost:1,localhost", "port"),
    ("localhost:1,localhost:2", "only etcd has several"),
    ("etcd://user:hunter2@https://localhost:1", "after etcds://"),
    ("etcds://localhost:1,http://localhost:2", "after etcds://"),
    ("etcd://user:hunter2", "port"),
    ("etcd://user:hunter2@localhost:1/\0", "character"),
    ("etcd://hunter2@localhost:1", "user:password"),
    ("etcd://user:hunter2@localhost:1?ca=x", "etcds://"),
    ("etcds://localhost:1?password=hunter2", "options"),
    ("etcds://localhost:1?key=x", "cert="),
    ("etcds://user:hunter2@localhost:1?ca=/no/such/file", "cannot load"),
]


@pytest.mark.parametrize(("url", "advice"), MISTAKES)
def test_an_engine_refuses_a_bad_url_without_showing_its_password(url, advice):
    with pytest.raises(kvflow.InvalidArgumentError, match=advice) as caught:
        kvflow.Engine(registry=url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_every_part_of_an_etcd_url_is_read():
    url = parse_url("etcds://a%40b:p@ss/%3F@[::1]:1,localhost:2/x/y/?ca=/a%20b&cert=c+d")
    assert (url.user, url.password, url.files) == ("a@b", "p@ss/?", {"ca": "/a b", "cert": "c+d"})
    assert str(url) == "etcds://[::1]:1,localhost:2/x/y"
    assert "p@ss" not in repr(url)


@pytest.mark.parametrize(
    "endpoints",
    [
        "a:1;b:2",
        "a:1, b:2",
        "a:1 ; b:2;",
        "a:1,,b:2,",
        "a:1;etcd://b:2",
        "http://a:1,http://b:2",
        "HTTP://a:1/, http://b:2/",
    ],
)
def test_endpoints_are_read_as_etcds_and_mooncakes_users_list_them(endpoints):
    assert str(parse_url(f"etcd://{endpoints}")) == "etcd://a:1,b:2/kvflow"
    assert str(parse_url(f'"ETCD://u:p;,@{endpoints}/x,y"\n')) == "etcd://a:1,b:2/x,y"
    secure = endpoints.lower().replace("://", "s://")
    assert str(parse_url(f"etcds://{secure}?ca=a;b")) == "etcds://a:1,b:2/kvflow"


def test_only_etcd_imports_aiohttp():
    program = """
import sys, kvflow
for url in (None, "tcp://localhost:1", "etcd://localhost:1"):
    kvflow.Engine(registry=url)
    print("aiohttp" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "False",
        "False",
        "True",
    ]
