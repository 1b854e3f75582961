"""A secret comes from a file, and a fleet changes it without stopping."""

import logging
import os
import re

import pytest
from support import any_transport

import kvflow

pytestmark = any_transport

OLD, NEW = "the secret as it has been", "the secret as it will be"


@pytest.fixture
def path(transport, tmp_path):
    (tmp_path / "secret").write_text(OLD)
    return tmp_path / "secret"


@pytest.mark.parametrize("encrypt", ["off", "always"])
async def test_in_three_steps_two_hosts_change_it_and_link_throughout(lab, tmp_path, encrypt):
    files = [tmp_path / name for name in ("near", "far")]
    for file in files:
        file.write_text(OLD)
    options = {"transports": "tcp", "encrypt": encrypt}
    near, far = await lab.near(secret=files[0], **options), await lab.far(secret=files[1], **options)
    kept = await (await lab.near("kept", secret=OLD, **options)).engine.link(far.address)

    async def link_and_unlink(side, address):
        await side.engine.unlink(await side.engine.link(address))

    for lines in ([OLD, NEW], [NEW, OLD], [NEW]):
        for file in files:
            file.write_text("".join(f"{line}\r\n" for line in lines))
            await link_and_unlink(near, far.address)
            await far.run(link_and_unlink, near.engine.address)
    assert await kept.regions() == {}
    with pytest.raises(kvflow.AccessDeniedError):
        await (await lab.near("late", secret=OLD, **options)).engine.link(far.address)


async def test_the_variable_names_a_file_for_engines_and_registries(lab, path, monkeypatch):
    monkeypatch.setenv("KVFLOW_SECRET_FILE", f'"{path}"')
    async with kvflow.Registry() as registry:
        far = await lab.far(secret=OLD, registry=registry.url)
        assert (await (await lab.near()).engine.link(far.address)).name == "far"
    monkeypatch.setenv("KVFLOW_SECRET", OLD)
    with pytest.raises(kvflow.InvalidArgumentError, match="both set"):
        kvflow.Engine()
    monkeypatch.delenv("KVFLOW_SECRET")
    monkeypatch.setenv("KVFLOW_SECRET_FILE", "")
    with pytest.raises(kvflow.InvalidArgumentError, match="KVFLOW_SECRET_FILE is blank"):
        kvflow.Engine()


async def test_a_file_that_is_being_rewritten_opens_nothing_and_locks_nobody_out(lab, path, caplog):
    near, member, stranger = await lab.near(secret=path), await lab.far(secret=OLD), await lab.far("stranger")
    path.write_text("")
    with caplog.at_level(logging.WARNING, "kvflow"):
        await member.do(lambda side, address: side.engine.link(address), near.engine.address)
    assert "stay in use" in caplog.text and OLD not in caplog.text
    with pytest.raises(kvflow.AccessDeniedError):
        await stranger.do(lambda side, address: side.engine.link(address), near.engine.address)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (os.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_text(" \n"), "one line, or two"),
        (lambda path: path.write_text(f"{OLD}\n" * 3), "one line, or two"),
        (lambda path: path.write_text(OLD * 200), "4 KiB"),
        (lambda path: path.write_text(f"{OLD}\nbw==\n"), "16 characters or more"),
        (lambda path: path.write_text(f"# The fleet's secret\n{OLD}"), "not a comment"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_not_quoted(transport, tmp_path, make, cause):
    make(path := tmp_path / "secret")
    with pytest.raises(kvflow.InvalidArgumentError, match=f"{re.escape(str(path))}.*{cause}") as caught:
        kvflow.Engine(secret=path)
    assert OLD not in str(caught.value)
