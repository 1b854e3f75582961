"""What listens for other hosts gives them an address that they can reach, or says what to change."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from pathlib import Path

import pytest
from support import WAIT_TIMEOUT, Side, any_transport
from support.confine import HOSTS, ip, libc, two_hosts
from support.ports import require_ipv6

import kvflow
from kvflow.control.interfaces import interface_hosts, is_local

pytestmark = any_transport

HERE, THERE = HOSTS
ELSEWHERE = "198.51.100.1"  # On a network that the other host has no route to.
REGISTRY = f"tcp://{THERE}:26500"
ADD_A_SILENT_HOST = "neighbour add 192.0.2.9 lladdr 02:00:00:00:00:09 dev wire"  # Nobody takes its packets.
CLONE_NEWNS, CLONE_NEWUTS, MS_BIND = 0x0002_0000, 0x0400_0000, 0x1000


@pytest.fixture
async def hosts(lab):
    """Neither has a default route. The second runs the registry."""
    here, there = await two_hosts(lab)
    for host in (here, there):
        await host.run(lambda side: os.environ.update(KVFLOW_SECRET="shared"))
        await host.do(lambda side: setattr(side, "stack", contextlib.AsyncExitStack()))
    await there.do(enter, kvflow.Registry, "0.0.0.0:26500")
    yield here, there
    for host in (here, there):
        await host.do(lambda side: side.stack.aclose())


def enter(side, make, *args, **options):
    return side.stack.enter_async_context(make(*args, **options))


async def add_a_network(host):
    for command in (
        "link add name spare type veth peer name spare-end",
        f"address add {ELSEWHERE}/24 dev spare",
        "link set dev spare up",
        "link set dev spare-end up",
    ):
        await host.run(ip, command)


async def address_of(side, **options):
    return (await enter(side, kvflow.Engine, **options)).address


async def start_a_node(side, **options):
    engine = await enter(side, kvflow.Engine, **options)
    await enter(side, kvflow.Store, engine, capacity="1MiB")
    return engine.address


async def put_and_get(side, registry=REGISTRY):
    async with kvflow.Engine(registry=registry) as engine, kvflow.Store(engine) as store:
        return await store.put("key", b"value"), await store.get("key")


async def first_line(side, arguments):
    """Of a server's command, which goes on running if it can."""
    command = "-m", "kvflow", *arguments.split()
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    node = await asyncio.create_subprocess_exec(sys.executable, *command, **pipes)

    async def stop():
        with contextlib.suppress(ProcessLookupError):
            node.kill()
        await node.communicate()

    side.stack.push_async_callback(stop)
    return (await asyncio.wait_for(node.stdout.readline(), WAIT_TIMEOUT)).decode()


async def test_a_wildcard_publishes_the_address_that_faces_the_registry(hosts):
    here, there = hosts
    await add_a_network(here)
    await here.run(ip, "route add default dev spare")
    assert await here.run(address_of, listen=":26000") == f"{ELSEWHERE}:26000"
    assert await here.run(start_a_node, listen=":26001", registry=REGISTRY) == f"{HERE}:26001"
    assert await there.run(put_and_get) == ("stored", b"value")


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
async def test_a_wildcard_with_no_default_route_publishes_the_only_address(hosts, wildcard):
    here, _ = hosts

    async def registry_url(side):
        return (await enter(side, kvflow.Registry, f"{wildcard}:26500")).url

    assert await here.run(address_of, listen=f"{wildcard}:26000") == f"{HERE}:26000"
    assert await here.run(registry_url) == f"tcp://{HERE}:26500"


async def test_a_wildcard_does_not_guess_among_several_addresses(hosts):
    here, _ = hosts
    await add_a_network(here)
    with pytest.raises(kvflow.InvalidArgumentError, match=rf"{HERE}, {ELSEWHERE}.*advertise"):
        await here.run(address_of, listen=":26000")
    assert await here.run(address_of, listen=":26000", advertise=HERE) == f"{HERE}:26000"


async def test_an_interface_counts_as_soon_as_it_has_a_carrier(hosts):
    here, _ = hosts
    await add_a_network(here)
    await here.run(ip, "link set dev spare-end down")
    assert await here.run(address_of, listen=":26000") == f"{HERE}:26000"
    # The kernel calls an interface running up to a second after its carrier comes. This mode holds it there.
    await here.run(ip, "link set dev spare mode dormant state dormant")
    await here.run(ip, "link set dev spare-end up")
    with pytest.raises(kvflow.InvalidArgumentError, match=f"{HERE}, {ELSEWHERE}"):
        await here.run(address_of, listen=":26001")


async def test_an_interface_gives_its_first_address_and_ipv4_before_ipv6(hosts):
    def hosts_of(side):
        return interface_hosts(ipv6=False), interface_hosts(ipv6=True)

    require_ipv6()
    here, _ = hosts
    await add_a_network(here)
    for command in (
        "address add 203.0.113.7/24 dev wire label wire:1",
        "address add 2001:db8::1/64 dev wire nodad",
        f"address del {ELSEWHERE}/24 dev spare",
        "address add 2001:db8:1::1/64 dev spare nodad",
        "address add fe80::1/64 dev spare-end nodad",
    ):
        await here.run(ip, command)
    assert await here.run(hosts_of) == ([HERE], [HERE, "2001:db8:1::1"])


async def test_loopback_is_not_published_to_a_registry_on_another_host(hosts):
    here, _ = hosts
    for options, remedy in (
        ({"listen": "127.0.0.1:26000"}, f"listen on {HERE}"),
        ({"listen": "localhost:26000"}, f"listen on {HERE}"),
        ({"listen": ":26000", "advertise": "localhost"}, f"advertise {HERE}"),
        ({"listen": "127.0.0.1:26000", "advertise": HERE}, "listen on that host"),
    ):
        with pytest.raises(kvflow.InvalidArgumentError, match=remedy):
            await here.run(start_a_node, registry=REGISTRY, **options)
    assert await here.run(start_a_node, listen=f"{HERE}:26000", registry=REGISTRY) == f"{HERE}:26000"


async def test_the_store_command_faces_its_registry(hosts):
    here, there = hosts
    await add_a_network(here)
    command = f"store --capacity 1MiB --registry {REGISTRY}"
    assert f"listen on {HERE}" in await here.run(first_line, f"{command} --listen 127.0.0.1")
    assert f"at {HERE}:" in await here.run(first_line, command)
    assert await there.run(put_and_get) == ("stored", b"value")


async def test_the_registry_command_prints_a_url_for_other_hosts(hosts):
    here, _ = hosts
    assert await here.run(first_line, "registry --listen 0.0.0.0") == f"tcp://{HERE}:26500\n"


async def test_the_first_miss_names_a_node_that_published_loopback(hosts):
    async def warnings_of_a_put(side):
        said = []
        logging.getLogger("kvflow").addFilter(lambda record: said.append(record.getMessage()))
        return await put_and_get(side), said

    here, there = hosts
    # Beside its registry, a node cannot know that other hosts will come.
    await there.run(start_a_node, listen="127.0.0.1:26000", registry="tcp://127.0.0.1:26500")
    results, said = await here.run(warnings_of_a_put)
    assert results == ("failed", None)
    assert "127.0.0.1:26000" in said[0] and "loopback" in said[0] and "this host can reach" in said[0]


async def test_a_failed_dial_names_what_to_change(hosts):
    async def join(side, address):
        await enter(side, kvflow.Group, address, rank=1, size=2, timeout=0.3)

    here, _ = hosts
    await here.run(ip, ADD_A_SILENT_HOST)
    for host, advice in (
        ("192.0.2.9", "no answer.*an address that this host can reach"),
        ("127.0.0.1", "this address is loopback"),
        (THERE, "listens only on its loopback"),
        (ELSEWHERE, "an address that this host can reach"),
    ):
        with pytest.raises(kvflow.DeadlineError, match=advice):
            await here.run(join, f"{host}:26000")


async def test_a_ticket_for_a_silent_address_names_what_to_change(hosts):
    here, there = hosts
    await here.run(ip, ADD_A_SILENT_HOST)
    await there.start("issuer", listen="0.0.0.0:0", advertise="192.0.2.9")
    await here.start("reader")
    for host in hosts:
        await host.add_cache()
    ticket = await there.run(Side.issue, "offer", [0], "job", {})
    with pytest.raises(kvflow.DeadlineError, match="an address that this host can reach"):
        await here.run(lambda side: side.engine.fetch(ticket, side.cache.select([0]), timeout=0.2))


async def test_listening_waits_for_a_route_to_the_registry(hosts):
    here, _ = hosts
    await here.start("late", registry=REGISTRY)
    await here.run(ip, f"route del {HERE.rpartition('.')[0]}.0/24")
    with pytest.raises(kvflow.DeadlineError, match="no route to the registry"):
        await here.run(lambda side: side.engine.listen(":26000", timeout=0.3))
    listening = here.run(lambda side: side.engine.listen(":26000"))
    await here.run(ip, f"route add {THERE} dev wire")
    await listening
    assert await here.run(lambda side: side.engine.address) == f"{HERE}:26000"


async def test_a_link_local_address_is_not_published_but_may_be_dialed(hosts):
    async def link(side):
        engine = await enter(side, kvflow.Engine, transports="tcp", timeout=5)
        return (await engine.link("[fe80::1%wire]:26000")).transport

    require_ipv6()
    here, there = hosts
    await here.run(ip, "address add fe80::1/64 dev wire nodad")
    await there.run(ip, "address add fe80::2/64 dev wire nodad")
    await here.run(ip, "-6 route add default via fe80::2 dev wire")  # As a router advertises it.
    assert await here.run(address_of, listen="[::]:26000") == f"{HERE}:26000"
    assert await there.run(link) == "tcp"


@pytest.mark.parametrize(("own", "other"), [("192.0.2.7", THERE), ("2001:db8::7", "2001:db8::2")])
async def test_a_host_that_may_bind_any_address_still_knows_its_own(hosts, own, other):
    def ask(side):
        for family in "ipv4", "ipv6":
            Path(f"/proc/sys/net/{family}/ip_nonlocal_bind").write_text("1")
        return is_local(own), is_local(other)

    require_ipv6()
    here, _ = hosts
    await here.run(
        ip, f"address add {own}/64 dev wire nodad" if ":" in own else f"address add {own}/24 dev wire"
    )
    assert await here.run(ask) == (True, False)


@pytest.fixture
async def named_hosts(hosts, tmp_path):
    """The first is called "first", which is loopback to it. It has another network too."""

    def name_hosts(side, own_name, table):
        libc("unshare", CLONE_NEWNS | CLONE_NEWUTS)
        socket.sethostname(own_name)
        Path(tmp_path, own_name).write_text(table)
        libc("mount", os.fsencode(tmp_path / own_name), b"/etc/hosts", None, MS_BIND, None)

    here, there = hosts
    await add_a_network(here)
    await here.run(name_hosts, "first", "127.0.1.1 first\n")  # As Debian's installer writes it.
    await there.run(name_hosts, "second", f"{HERE} first\n")
    return hosts


async def test_a_group_on_a_host_whose_own_name_is_loopback_is_reached(named_hosts):
    async def gather(side, rank):
        async with kvflow.Group("first:26000", rank=rank, size=2) as group:
            return await group.all_gather(rank)

    here, there = named_hosts
    assert await asyncio.gather(here.run(gather, 0), there.run(gather, 1)) == [[0, 1], [0, 1]]


async def test_an_engine_on_such_a_host_is_known_by_that_name(named_hosts):
    here, _ = named_hosts
    assert await here.run(address_of, listen="first:26000") == "first:26000"


async def test_a_node_beside_a_registry_on_such_a_host_is_reached(named_hosts):
    here, there = named_hosts
    registry = "tcp://first:26501"
    await here.do(enter, kvflow.Registry, registry)
    assert "at first:" in await here.run(first_line, f"store --capacity 1MiB --registry {registry}")
    assert await there.run(put_and_get, registry) == ("stored", b"value")
