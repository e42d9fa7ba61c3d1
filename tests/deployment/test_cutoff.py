"""An ended NATS user stays ended, whatever happens to NATS, the store and the controllers."""

import asyncio
import contextlib
import time

import pytest
from msgspec.structs import replace

from capneg._readers import read_credentials
from capneg_ops.admin.control import Control
from capneg_ops.admin.users import EndedUser, end_users, ended_users, is_ended, note_end
from capneg_ops.bench.servers import addresses, nats_cluster
from capneg_ops.controller.cutoff import cutting_off
from capneg_schemas.credentials import ControllerCredentials, WorkerCredentials
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import Enrolment
from capneg_workers import ACCESS, AGENTS, open_store, stream_of
from tests.deployment.servers import HOST, stop
from tests.support.nats_users import connected, is_refused, new_user
from tests.support.waiting import eventually, until


def set_up(site, *ports):
    site.set_up(addresses(ports, "nats://"), f"redis://{HOST}:1")


@pytest.fixture
def port(site):
    (port,) = site.ports(1)
    set_up(site, port)
    site.nats(port)
    return port


@contextlib.asynccontextmanager
async def controller(site, url=None):
    credentials = read_credentials(site.stack.folder / "controller.creds", ControllerCredentials)
    if url:
        system = replace(credentials.authority.system, url=url)
        credentials = replace(credentials, authority=replace(credentials.authority, system=system))
    access = replace(credentials.root.store, url=url or credentials.root.store.url)
    async with (
        open_store(access, "test") as store,
        cutting_off(Control(store, credentials.root), credentials),
    ):
        yield store


async def test_an_ended_user_is_closed_and_refused_and_others_go_on(site, port):
    (user, access), (other, others_access) = (new_user(site.stack.operator) for _ in range(2))
    async with controller(site) as store, connected(access) as bus:
        async with connected(others_access) as bystander:
            assert await end_users(store, {user: None})
            await eventually(lambda: not bus.is_connected)
            await bystander.flush()
            assert not bystander.stats["reconnects"]
        assert await is_refused(access)
        assert (await is_ended(store, user), await is_ended(store, other)) == (True, False)
        with pytest.raises(InvalidInput, match="not a NATS user"):
            await end_users(store, {"*": None})


async def test_a_restart_with_no_controller_and_a_repeated_setup_let_nobody_back(site, port):
    user, access = new_user(site.stack.operator)
    async with controller(site) as store:
        assert await end_users(store, {user: None})
    stop(site.processes[port])
    before = {path: path.read_bytes() for path in site.stack.folder.glob("*.*")}
    set_up(site, port)
    assert before == {path: path.read_bytes() for path in site.stack.folder.glob("*.*")}
    site.nats(port)
    assert await is_refused(access)


async def test_an_end_waits_for_a_controller_and_for_its_time(site, port):
    (user, access), (later, laters_access) = (new_user(site.stack.operator) for _ in range(2))
    async with site.stack.store() as store:
        assert not await end_users(store, {user: None})
        assert not await end_users(store, {later: None}, at=int(time.time()) + 3600)
        assert not await is_ended(store, user)
    async with controller(site) as store:
        await until(lambda: is_ended(store, user))
        assert (await is_refused(access), await is_refused(laters_access)) == (True, False)
        await end_users(store, {later: None}, at=int(time.time()) + 2)
        await until(lambda: is_ended(store, later))
        assert await is_refused(laters_access)


async def test_a_restored_store_learns_of_the_ended_from_nats(site, port):
    (user, access), (second, _) = (new_user(site.stack.operator) for _ in range(2))
    site.stack.command("store", "backup", site.folder / "store.zip")
    async with controller(site) as store:
        assert await end_users(store, {user: None})
    site.stack.restore(site.folder / "store.zip")
    async with controller(site) as store:
        assert await end_users(store, {second: None})
        assert await is_refused(access)
        await until(lambda: is_ended(store, user))


async def test_expired_users_are_dropped_and_a_services_user_is_never_ended(site, port):
    (old, _), (user, _) = (new_user(site.stack.operator) for _ in range(2))
    async with controller(site) as store:
        own = read_credentials(site.stack.folder / "controller.creds", ControllerCredentials)
        later = int(time.time()) + 1
        await end_users(store, {old: 1000, own.authority.services[0]: None}, at=later)
        await store.jetstream.publish(f"$KV.{ACCESS}.ended.{new_user(own.root)[0]}", b"junk")
        await eventually(lambda: time.time() > later)
        assert await end_users(store, {user: int(time.time()) + 60})
        assert set(await ended_users(store)) == {user, own.authority.services[0]}
        assert not await is_ended(store, own.authority.services[0])
        assert (await store.jetstream.stream_info(stream_of(ACCESS))).state.messages == 4


async def test_a_controller_ends_the_users_that_a_removal_has_left_admitted(site, port):
    (user, access), (earlier, _), (live, _) = (new_user(site.stack.operator) for _ in range(3))
    async with site.stack.store() as store:
        gone = Enrolment("gone", "", {}, user, 1, removed_at=2)
        await store.put(AGENTS, "gone", gone)
        await store.put(AGENTS, "on", Enrolment("on", "", {}, live, 1, earlier_users={earlier: 2}))
    async with controller(site) as store:
        await until(lambda: is_ended(store, user))
        assert await is_refused(access)
        assert set(await ended_users(store)) == {user, earlier}


@pytest.mark.environment
async def test_a_full_list_is_told_stops_no_rotation_and_empties_with_a_new_signer(
    site, port, monkeypatch, caplog
):
    monkeypatch.setattr("capneg_ops.admin.users._BYTES_OF_A_USER", (1 << 20) // 5)
    stack = site.stack
    users = [new_user(stack.operator)[0] for _ in range(6)]
    async with controller(site) as store:
        assert await end_users(store, dict.fromkeys(users[:4]))
        assert "nearly full" in stack.command("store", "status").stderr
        await note_end(store, users[4], EndedUser(0, None))
        await note_end(store, users[5], EndedUser(0, None))
        await eventually(lambda: "5 ended users is full" in caplog.text)
        assert not await is_ended(store, users[5])
    stolen = read_credentials(stack.folder / "worker.creds", WorkerCredentials).store
    stack.command("rotate", "worker")
    assert await is_refused(stolen)

    stack.command("rotate", "operator")
    fresh = [new_user(stack.operator)[0] for _ in range(2)]
    async with controller(site) as store:
        assert await end_users(store, dict.fromkeys(fresh))
    assert not stack.command("store", "status").stderr


async def test_racing_controllers_end_users_on_every_node_and_on_one_that_was_away(site):
    ports = site.ports(3)
    set_up(site, *ports)
    nats_cluster(site, ports)
    urls = [f"nats://{HOST}:{port}" for port in ports]

    async def is_ready():
        with contextlib.suppress(Unavailable):
            async with site.stack.store():
                return True

    await until(is_ready)
    users = dict(new_user(site.stack.operator) for _ in range(9))
    async with contextlib.AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(controller(site, url)) for url in urls]

        async def end_one(store, user):
            await end_users(store, {user: None})
            await until(lambda: is_ended(store, user))
            assert all([await is_refused(replace(users[user], url=url)) for url in urls])

        await asyncio.gather(*map(end_one, stores * 3, users))
    # As if it had been down all the while.
    away = site.processes[ports[2]]
    stop(away)
    for saved in (site.folder / f"cwd-{ports[2]}").rglob("*.jwt"):
        saved.unlink()
    site.start(ports[2], *away.args)
    await until(is_ready)
    async with controller(site, urls[0]):
        for access in users.values():
            await until(lambda access=access: is_refused(replace(access, url=urls[2])))
