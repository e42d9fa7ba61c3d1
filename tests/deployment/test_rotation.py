"""Stolen credentials are replaced in place, and the store and the audit go on."""

import asyncio
import json
from unittest import mock

import pytest
from msgspec.structs import replace

from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth, recovery
from capneg_ops.admin.folder import Folder, new_state
from capneg_ops.admin.users import end_users, is_ended
from capneg_ops.archive import archiver as archiving
from capneg_schemas.credentials import (
    AgentCredentials,
    ArchiverCredentials,
    ControllerCredentials,
    WorkerCredentials,
)
from capneg_schemas.errors import Unavailable
from capneg_workers import ACCESS, CONFIG, Registry
from tests.deployment.servers import HOST, agree, stop
from tests.deployment.shared_nats import write_accounts
from tests.support.documents import offering
from tests.support.nats_users import is_refused, new_user
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import eventually


def users_of(stack):
    worker = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    controller = read_credentials(stack.folder / "controller.creds", ControllerCredentials)
    archiver = read_credentials(stack.folder / "archiver.creds", ArchiverCredentials)
    return {
        "worker": worker.store,
        "answering": worker.bus,
        "archiver": archiver.store,
        "operator": stack.operator.store,
        "controller": controller.bus,
    } | ({"system": controller.authority.system} if controller.authority else {})


async def refused(users):
    return {name for name, access in users.items() if await is_refused(access)}


def rotate(stack, service):
    return json.loads(stack.command("rotate", service, "--json").stdout)


async def test_up_takes_each_rotation_by_itself_and_the_audit_still_verifies(tmp_path):
    signed = {"worker", "answering", "archiver", "operator", "controller"}
    ends = {
        "archiver": {"archiver"},
        "worker": {"worker", "answering"},
        "operator": signed,
        "controller": signed | {"system"},
    }
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1") as stack:
        planner, coder, away = await stack.enrol("planner", "coder", "away")
        elsewhere = stack.creds(away).rename(tmp_path / "away.creds")
        stack.command("operator", "add", "ci", "--role", "viewer")

        async def negotiate():
            async with stack.connect(planner, timeout=30) as one, stack.connect(coder) as other:
                await other.advertise(offering(other, "read_file", "search", "bash"))
                await agree(one, other)

        await negotiate()
        for service, expected in ends.items():
            before, root, redis = users_of(stack), stack.operator, stack.info["redis_url"]
            done = rotate(stack, service)
            assert await refused(before) == expected
            assert await refused(users_of(stack)) == set()
            assert await is_refused(new_user(root)[1]) == (expected >= signed)
            assert (stack.operator.broker != root.broker) == (service == "worker")
            assert (stack.info["redis_url"] != redis) == (service == "worker")
            assert done["stale_agents"] == ([] if service == "archiver" else [away])
            assert done["stale_operators"] == (["ci"] if expected >= signed else [])
            assert done["suspect"] == []
            await negotiate()
            stack.command("audit", "verify")
        stack.command("reissue", away, "--file", elsewhere)
        assert not await is_refused(read_credentials(elsewhere, AgentCredentials).bus)
        changes = json.loads(stack.command("audit", "changes", "--json").stdout)
        rotations = [c for c in changes if (c["action"], c["outcome"]) == ("key.rotate", "done")]
        assert [each["details"]["service"] for each in rotations] == list(ends)
        assert len(await stack.records(planner)) == 5


@pytest.fixture
def port(site):
    return site.ports(1)[0]


def set_up(site, port, *flags):
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:1", *flags)


def restart(site, port):
    stop(site.processes[port])
    site.nats(port)


async def test_on_ones_own_nats_it_needs_no_controller_and_outlasts_a_restart(site, port):
    set_up(site, port)
    site.nats(port)
    before = users_of(site.stack)
    site.stack.set_policy(OPEN_POLICY)
    async with site.stack.store() as store:
        await store.jetstream.publish(f"$KV.{CONFIG}.policy", b'{"seq": 2}')
        own = nats_auth.public_key(before["archiver"].seed)
        for key in ("account-turn", f"ended.{own}"):
            await store.jetstream.publish(f"$KV.{ACCESS}.{key}", b'{"seq": 2}')
        (finding,) = rotate(site.stack, "archiver")["suspect"]
        assert finding == "'policy' was damaged, and has its last good value again"
        assert await Registry(store).policy()
    restart(site, port)
    assert await refused(before) == {"archiver"}

    with mock.patch.object(recovery, "_reissue", side_effect=Unavailable("cut short")):
        site.stack.command("rotate", "controller", code=3)
    assert "cut short" in site.stack.command("rotate", "worker", code=2).stderr
    assert "stop them all" in rotate(site.stack, "controller")["next"][0]
    assert await refused(before) == before.keys() - {"system"}
    restart(site, port)
    assert await refused(before) == before.keys()
    assert await refused(users_of(site.stack)) == set()
    site.stack.command("audit", "verify")


@pytest.mark.environment
async def test_a_new_signer_takes_over_a_rotation_that_was_cut_short(site, port):
    set_up(site, port)
    site.nats(port)
    before = users_of(site.stack)
    with mock.patch.object(recovery, "_end_service", side_effect=Unavailable("cut short")):
        site.stack.command("rotate", "worker", code=3)
    assert any("Redis" in step for step in rotate(site.stack, "operator")["next"])
    assert await refused(before) == before.keys() - {"system"}
    site.stack.command("audit", "verify")


async def test_an_archiver_that_nats_refuses_ends_to_be_restarted(site, port, monkeypatch, caplog):
    monkeypatch.setattr(archiving, "_REFUSED_SECONDS", 0)
    caplog.set_level("INFO", "capneg.archiver")
    set_up(site, port)
    site.nats(port)
    site.stack.set_policy(OPEN_POLICY)
    old = read_credentials(site.stack.folder / "archiver.creds", ArchiverCredentials)
    running = asyncio.create_task(archiving.run_archiver(old, str(site.folder / "a"), [], None))
    await eventually(lambda: "ready" in caplog.text)
    rotate(site.stack, "controller")
    restart(site, port)
    with pytest.raises(Unavailable, match="refuses these credentials"):
        await asyncio.wait_for(running, 60)


async def test_an_earlier_releases_forgotten_users_and_its_account_key_end(site, port):
    folder, state = Folder(site.stack.folder), replace(new_state(None), nats_signing_key=None)
    folder.path.mkdir()
    folder.write(state, f"nats://{HOST}:{port}", f"redis://{HOST}:1", None)
    site.nats(port)
    root = site.stack.operator
    _, forgotten = new_user(root)
    assert not await is_refused(forgotten)
    assert "rotate operator" in site.stack.command("rotate", "archiver", code=2).stderr
    assert "stop them all" in rotate(site.stack, "worker")["next"][0]
    restart(site, port)
    assert await refused({"forgotten": forgotten, "new": new_user(root)[1]}) == {"forgotten", "new"}
    assert await refused(users_of(site.stack)) == set()
    site.stack.command("audit", "verify")


async def test_under_another_operator_it_gives_the_commands_and_takes_their_word(site, port):
    account, stack = nats_auth.new_seed("account"), site.stack

    def publish_account():
        signer = nats_auth.public_key(stack.operator.account_key)
        write_accounts(site.folder / "theirs.conf", account, signer, nats_auth.new_seed("account"))
        site.nats(port, accounts="theirs.conf")
        return signer

    set_up(site, port, "--nats-account", nats_auth.public_key(account))
    old_signer = publish_account()
    user, _ = new_user(stack.operator)
    async with stack.store() as store:
        assert not await end_users(store, {user: None})
        commands = stack.command("cutoff", "list").stdout.splitlines()
        assert commands[0] == f"nsc revocations add-user --account capneg --user-public-key {user}"
        stack.command("cutoff", "done", new_user(stack.operator)[0], code=2)
        stack.command(*commands[-1].split()[1:])
        assert await is_ended(store, user)
    archiver = nats_auth.public_key(users_of(stack)["archiver"].seed)
    assert f"--user-public-key {archiver}" in rotate(stack, "archiver")["next"][0]

    before, step = users_of(stack), rotate(stack, "operator")["next"][0]
    stop(site.processes[port])
    assert f"--sk {publish_account()} --rm-sk {old_signer}" in step
    assert await refused(before) == before.keys()
    stack.command("audit", "verify")
