"""A backup brings a broker back on an empty NATS server, and a bad one changes nothing."""

import random
import shutil
import zipfile
from unittest import mock

from capneg_ops.admin.backup import Backup
from capneg_workers import CALLS, REVOCATIONS, stored_epochs
from capneg_workers.store.layout import CALL_SUBJECT
from tests.deployment.servers import HOST, agree, stop
from tests.support.commands import command
from tests.support.documents import offering
from tests.support.guards import verdict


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
