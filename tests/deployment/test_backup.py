"""A backup brings a broker back on an empty NATS server, and a bad one changes nothing."""

import json
import random
import shutil
import zipfile
from unittest import mock

import pytest

from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth
from capneg_ops.admin.backup import Backup
from capneg_ops.admin.endings import Endings
from capneg_ops.admin.instance_ends import bearer_of, find_bar
from capneg_ops.admin.instances import end_instance
from capneg_ops.admin.issuer_keys import KeySource
from capneg_ops.admin.operators import list_operators
from capneg_ops.admin.trust import Trust, list_trust
from capneg_ops.admin.users import ended_users
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import BrokerKeys
from capneg_workers import (
    ACCESS,
    CALLS,
    CONFIG,
    KEYS,
    REVOCATIONS,
    Registry,
    read_instances,
    stored_epochs,
)
from capneg_workers.store.layout import CALL_SUBJECT
from tests.deployment.servers import HOST, agree, stop
from tests.support.commands import command
from tests.support.documents import offering
from tests.support.guards import verdict
from tests.support.instances import fleet_of


async def test_a_restored_broker_has_its_agents_grants_revocations_and_audit(site, tmp_path):
    nats_port, redis_port = site.ports(2)
    urls = f"nats://{HOST}:{nats_port}", f"redis://{HOST}:{redis_port}"
    site.set_up(*urls)
    site.redis(redis_port)
    nats, stop_worker = site.nats(nats_port), site.worker()
    run, backup = site.stack.command, tmp_path / "backup.zip"
    async with site.pair() as (planner, coder), site.stack.store() as store:
        kept, revoked = await agree(planner, coder), await agree(planner, coder)
        await planner.revoke(revoked.id)
        bulk = random.Random(1).randbytes(900_000)
        await store.jetstream.publish(f"{CALL_SUBJECT}.bulk", bulk)
    records = site.json("audit", "list")
    run("store", "backup", backup)
    assert backup.stat().st_mode & 0o077 == 0
    assert "exists" in run("store", "backup", backup, code=2).stderr
    assert "--replace" in run("store", "restore", backup, code=2).stderr

    data, bad = backup.read_bytes(), tmp_path / "bad.zip"
    middle = len(data) // 2
    for damaged in (data[:middle], data[:middle] + b"!!!!" + data[middle + 4 :], b""):
        bad.write_bytes(damaged)
        assert "is damaged" in run("store", "restore", bad, "--replace", code=2).stderr
    with zipfile.ZipFile(backup) as whole, zipfile.ZipFile(bad, "w") as part:
        part.writestr("manifest.json", whole.read("manifest.json"))
    assert "is damaged" in run("store", "restore", bad, "--replace", code=2).stderr
    other = ["--dir", tmp_path / "other"]
    command("setup", *other, "--nats-url", urls[0], "--redis-url", urls[1])
    assert "another broker's" in command("store", "restore", backup, *other, code=2).stderr
    assert site.json("audit", "list") == records

    stop_worker()
    stop(nats)
    shutil.rmtree(tmp_path / f"data-{nats_port}")
    site.redis_client(redis_port).flushall()
    site.nats(nats_port)
    refusal = run("store", "restore", backup, "--replicas", 3, code=2).stderr
    assert "3 replicas need a cluster" in refusal
    assert "capneg-probe" not in run("store", "status").stdout
    assert site.json("audit", "list") == []
    run("store", "restore", backup)
    run("store", "restore", backup, "--replace")
    site.worker()

    assert site.json("audit", "list") == records
    async with (
        site.stack.connect(planner.name) as planner,
        site.stack.connect(coder.name) as coder,
        site.stack.store() as store,
    ):
        assert (await store.jetstream.get_last_msg(CALLS, f"{CALL_SUBJECT}.bulk")).data == bulk
        await coder.advertise(offering(coder, "read_file"))
        guard = await coder.guard()
        assert (verdict(guard, kept), verdict(guard, revoked)) == ("revoked", "revoked")
        assert verdict(guard, await agree(planner, coder)) == "allowed"
        (epoch,) = (await stored_epochs(store)).epochs
        assert "backup" in epoch.cause
    assert len(site.json("audit", "list")) == len(records) + 1


@pytest.mark.environment
@pytest.mark.parametrize("is_store_lost", [False, True])
async def test_a_restore_brings_back_no_key_or_seal_that_was_replaced(site, is_store_lost):
    nats_port, redis_port = site.ports(2)
    site.set_up(f"nats://{HOST}:{nats_port}", f"redis://{HOST}:{redis_port}")
    site.redis(redis_port)
    nats, stop_worker = site.nats(nats_port), site.worker()
    stack, path = site.stack, site.folder / "backup.zip"
    async with site.pair() as pair:
        await agree(*pair)
    stop_worker()
    stack.command("rotate", "archiver")
    stack.command("store", "backup", path)
    stack.command("rotate", "operator")
    stale = shutil.copy(stack.folder / "operator.creds", site.folder / "stale.creds")
    stolen = read_credentials(stack.folder / "worker.creds", WorkerCredentials).store
    stack.command("rotate", "worker")
    if is_store_lost:
        stop(nats)
        shutil.rmtree(site.folder / f"data-{nats_port}")
        stack.command("setup", "--nats-url", stolen.url, "--redis-url", f"redis://{HOST}:1")
        site.nats(nats_port)
        stack.restore(path)
    else:
        command("store", "restore", path, "--replace", "--creds", stale)
    async with stack.store() as store:
        listed, _ = await store.load(CONFIG, KEYS, BrokerKeys)
        assert tuple(each.key for each in listed.keys) == stack.operator.broker.keys
        assert nats_auth.public_key(stolen.seed) in await ended_users(store)
    found = json.loads(stack.command("audit", "verify", "--json", code=1).stdout)
    assert {each["kind"] for each in found["problems"]} == {"gap"}


@pytest.mark.environment
async def test_a_restore_that_is_run_again_brings_back_nobody_who_was_ended(site):
    (port,) = site.ports(1)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:1")
    site.nats(port)
    stack, path, run = site.stack, site.folder / "backup.zip", site.stack.command
    gone, rotated, kept = await stack.enrol("gone", "rotated", "kept")
    for name in ("gone", "rotated", "kept"):
        run("operator", "add", name, "--role", "admin")
    source = KeySource(url="https://issuer.test/keys")
    trust = Trust(name="ci", issuer="i", audience="a", subject="s", agent=kept, keys=source)
    async with stack.store() as store:
        await store.put(ACCESS, "trust.ci", trust)
    run("store", "backup", path)
    run("remove", gone)
    run("rotate", "agent", rotated, "--grace", "0")
    run("operator", "remove", "gone")
    run("operator", "rotate", "rotated")
    run("trust", "remove", "ci")
    with mock.patch.object(Endings, "apply", side_effect=Unavailable("cut short")):
        run("store", "restore", path, "--replace", code=3)
    said = run("store", "restore", path, "--replace").stderr
    assert f"rotate agent {rotated}`" in said
    assert "operator add rotated`" in said
    async with stack.store() as store:
        members = [await Registry(store).member(name) for name in (gone, rotated, kept)]
        assert [each and bool(each.key) for each in members] == [None, False, True]
        assert [each.name for each in await list_operators(store)] == ["kept"]
        assert await list_trust(store) == []
        assert len(await ended_users(store)) == 4
    run("rotate", "agent", rotated)
    run("store", "backup", newer := site.folder / "newer.zip")
    run("store", "restore", path, "--replace")
    assert "has ended" not in run("store", "restore", newer, "--replace").stderr


async def test_a_restore_stores_its_epoch_before_any_agent_or_revocation(site, tmp_path):
    nats_port, redis_port = site.ports(2)
    site.set_up(f"nats://{HOST}:{nats_port}", f"redis://{HOST}:{redis_port}")
    site.nats(nats_port)
    await site.stack.enrol("planner")
    site.stack.command("store", "backup", path := tmp_path / "backup.zip")
    upload, states = Backup._upload, []

    async def watched(self, store, snapshot, replicas):
        await upload(self, store, snapshot, replicas)
        states.append((snapshot.stream, (await stored_epochs(store)).current > 0))

    with mock.patch.object(Backup, "_upload", watched):
        site.stack.command("store", "restore", path, "--replace")
    assert [name for name, has_epoch in states if not has_epoch] == ["KV_capneg-config"]
    assert states[-1] == (REVOCATIONS, True)


@pytest.mark.environment
async def test_a_restore_keeps_bars_and_ended_instances(site, tmp_path):
    (port,) = site.ports(1)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:1")
    site.nats(port)
    stack, path = site.stack, site.folder / "backup.zip"
    async with fleet_of(stack, tmp_path) as fleet:
        name = await fleet.agent("planner")
        for provider in (None, "gateway"):
            await fleet.admit(name, only_provider=provider)
        joined, held = await read_instances(fleet.control.store, name)
        await end_instance(fleet.control, held.address, "earlier")
        stack.command("store", "backup", path)
        for each in (joined, held):
            await end_instance(fleet.control, each.address, "later")
    stack.command("store", "restore", path, "--replace")
    async with stack.store() as store:
        assert [bool(each.ended_at) for each in await read_instances(store, name)] == [True, True]
        assert (await find_bar(store, bearer_of(held))).reason == "later"
