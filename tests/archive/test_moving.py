"""The archiver keeps a small stream from filling, loses nothing when killed, and cleans up."""

import asyncio
import gzip
import json
import os
import signal
import time
from unittest import mock

import pytest

import capneg
from capneg._readers import read_credentials
from capneg_ops.admin import partitions
from capneg_ops.archive import cleanup, upgrade
from capneg_ops.archive.mover import Mover
from capneg_ops.archive.storage import Storage
from capneg_ops.dashboard.negotiations import NegotiationList
from capneg_ops.dashboard.search import Search
from capneg_ops.jetstream import on_stream, update_stream
from capneg_schemas.credentials import ArchiverCredentials
from capneg_schemas.signing import PrivateKey
from capneg_workers import (
    DECISIONS,
    DOCUMENTS,
    REVOCATIONS,
    STATUS,
    AuditCapacity,
    History,
    Loss,
    begin_epoch,
    remaking_key,
    signed_part,
    stored_epochs,
    stream_of,
)
from tests.archive.support import (
    archived_through,
    archiver,
    bare_stack,
    check_history,
    negotiate_many,
    output,
    shrink,
)
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import PATIENCE, eventually, take, until

STEPS = {
    "the segment": ("capneg_ops.archive.mover", "Storage.put", 1, ".jsonl.gz"),
    "the index": ("capneg_ops.archive.mover", "Mover._write", 1),
    "some grants": ("capneg_workers.store.jetstream", "Store.append", 20),
    "all grants": ("capneg_workers.store.grants", "Ledger.carry", 1),
    "the catalog": ("capneg_ops.archive.mover", "Mover._list", 1),
    "the purge": ("capneg_ops.archive.mover", "purge_through", 1),
}


@pytest.fixture
def stack(tmp_path):
    with bare_stack(tmp_path) as running:
        yield running


def mover_of(stack, store):
    credentials = read_credentials(stack.folder / "archiver.creds", ArchiverCredentials)
    storage = Storage(str(stack.folder / "archive"))
    return Mover(store, storage, credentials), storage


def files(stack):
    return {path.name for path in (stack.folder / "archive").iterdir()} - {"witness.json"}


async def test_five_times_the_stream_is_granted_while_the_archiver_dies_at_each_step(
    stack, planner, coder
):
    stack.command("audit", "retention", "--size", "1MiB")
    count = 0

    async def keep_negotiating():
        nonlocal count
        # A record takes more than 600 bytes.
        while count * 600 < 5 << 20 or not dying.done():
            await negotiate_many(planner, coder, 250)
            count += 250

    def die_at_each_step():
        for step in STEPS.values():
            with archiver(stack, dies_after=step) as process:
                assert process.wait(PATIENCE) == -9

    dying = asyncio.ensure_future(asyncio.to_thread(die_at_each_step))
    load = asyncio.ensure_future(keep_negotiating())
    await dying
    with archiver(stack):
        await load
        check_history(stack, count)
        assert len(output(stack, "grants")) == count * 4 // 5
        # What the dead left behind goes once a later attempt is listed.
        await eventually(
            lambda: (
                len(files(stack)) == 2 * output(stack, "audit", "retention")["archive"]["segments"]
            )
        )


async def test_partitions_share_the_decisions_and_are_read_as_one(stack, planner, coder):
    events, guard = planner.events(), await coder.guard()
    first = await planner.negotiate(coder.name, needing(planner, "bash"))
    async with stack.store() as store:
        with mock.patch.object(partitions, "_NOTICE_MILLIS", 1000):
            since = await partitions.set_partitions(store, 3)
        await eventually(lambda: time.time() * 1000 > since)
        await shrink(stack, 96 << 10)
        with archiver(stack):
            wide = [
                await planner.negotiate(coder.name, needing(planner, "bash")) for _ in range(20)
            ]
            await negotiate_many(planner, coder, 600)
            await archived_through(stack, 50)
            assert all(150 < len(each) < 270 for each in await History(store).extents())
            check_history(stack, 621)
            listed = output(stack, "audit", "list")
            assert [each["id"] for each in listed[:21]] == [each.id for each in (first, *wide)]
            assert all(output(stack, "audit", "show", each.id)["id"] == each.id for each in wide)
            (stack.folder / "export").write_text(stack.command("audit", "export").stdout)
            assert output(stack, "audit", "verify", stack.folder / "export")["records"] == 621
            heard = await take(events, 621)
            assert {each.grant_id for each in heard} == {each["id"] for each in listed}
            resumed = await take(planner.events(after=heard[300].cursor), 320)
            assert {each.grant_id for each in resumed} == {each.grant_id for each in heard[301:]}

            listing, seen, before = NegotiationList(store), [], None
            while not seen or before:
                page = await listing.page(Search(), "", before)
                seen, before = seen + [row["id"] for row in page["rows"]], page["older"]
            assert sorted(seen) == sorted(each["id"] for each in listed)

    wide += [await planner.negotiate(coder.name, needing(planner, "bash")) for _ in range(20)]
    narrow = {"rules": [{"name": "less", "allow": {"tools": ["read_file", "other_*"]}}]}
    revoked = output(stack, "policy", "set", "-", input=json.dumps(narrow))["revoked"]
    assert sorted(revoked) == sorted(each.id for each in (first, *wide))
    await denial(guard, wide[0])


async def test_documents_leave_jetstream_unless_a_grant_or_a_roster_needs_them(
    stack, planner, coder, join
):
    idle = await join("idle")
    await idle.advertise(offering(idle, "read_file", "unusual"))
    grant = await planner.negotiate(coder.name, needing(planner, "bash"))
    for number in range(40):
        with pytest.raises(Exception, match="absent"):
            await planner.negotiate(coder.name, needing(planner, f"absent_{number}"))
    async with stack.store() as store:
        mover, _ = mover_of(stack, store)
        (log,) = await mover.history.logs()
        assert await mover.archive(log, 41, time.time())
        await mover.free(log, time.time())
        await cleanup.free_documents(store, mover)
        assert (await AuditCapacity.of(store, stream_of(DOCUMENTS))).records > 80
        with mock.patch.multiple(cleanup, REWRITE_SECONDS=0, AGE_MARGIN=0):
            await cleanup.free_documents(store, mover)
        # Two descriptors, the policy, the grant's three, and the newest.
        assert (await AuditCapacity.of(store, stream_of(DOCUMENTS))).records == 7
    assert output(stack, "grants")[0]["agreed"]["tools"] == ["bash"]
    assert await planner.negotiate(idle.name, needing(planner, "unusual"))
    assert await planner.delegate(grant, planner.name, needing(planner, "bash"))
    with archiver(stack):
        check_history(stack, 43)


async def test_segments_and_unlisted_files_go_when_they_have_aged_out(stack, planner, coder):
    await negotiate_many(planner, coder, 20)
    async with stack.store() as store:
        mover, storage = mover_of(stack, store)
        (log,), now = await mover.history.logs(), time.time()
        assert await mover.archive(log, 10, now)
        await mover.free(log, now)
        lost, foreign = f"{DECISIONS}.{11:015}.0.lost.jsonl.gz", "notes.txt"
        for name in (lost, foreign):
            await storage.put(name, b"x")

        async def left_after(days):
            await cleanup.expire_segments(store, mover, storage, log, now + days * 86400)
            await cleanup.check_files(store, mover, storage, now + days * 86400)
            return len(files(stack))

        assert await left_after(89) == 4
        config = (await on_stream(store, "INFO", DECISIONS))["config"]
        await update_stream(store, DECISIONS, max_age=86400 * 10**9)
        assert await left_after(91) == 4
        await update_stream(store, DECISIONS, max_age=config["max_age"])
        assert await left_after(91) == 1
        assert (await log.extent(), files(stack)) == (range(11, 21), {foreign})


async def test_a_stream_that_went_back_before_the_archives_end_loses_no_new_record(
    stack, planner, coder
):
    await negotiate_many(planner, coder, 20)
    async with stack.store() as store:
        mover, _ = mover_of(stack, store)
        (log,) = await mover.history.logs()
        assert await mover.archive(log, 15, time.time())
        entries = [entry async for entry in log.stream.read(">")]
        config = (await on_stream(store, "INFO", DECISIONS))["config"]
        await on_stream(store, "DELETE", DECISIONS)
        await on_stream(store, "CREATE", DECISIONS, config)
        for entry in entries[:5] + entries[:4:-1]:
            await store.jetstream.publish(entry.subject, entry.data)
        await mover.free(log, time.time())
        assert (await log.in_stream(), await mover.listed(log)) == (range(1, 21), [])
    assert len(files(stack)) == 2


async def test_a_folder_that_cannot_be_written_is_named_and_nothing_is_lost(stack, planner, coder):
    await shrink(stack, 64 << 10)
    folder = stack.folder / "archive"

    async def problem():
        return output(stack, "audit", "retention")["archive"]["problem"]

    assert "no archiver has run" in await problem()
    with archiver(stack):
        folder.rename(folder.with_name("moved"))
        folder.write_text("in the way")
        await negotiate_many(planner, coder, 60)

        async def is_named():
            return str(folder) in (await problem() or "")

        await until(is_named)
        folder.unlink()
        await archived_through(stack, 10)
        check_history(stack, 60)


async def test_the_archiver_alone_notices_a_loss_and_refuses_another_brokers_archive(stack):
    kept = stack.folder / "archive" / "witness.json"
    with archiver(stack):
        await eventually(kept.exists)
    seen = json.loads(kept.read_text())
    seen["marks"]["streams"][REVOCATIONS]["sequence"] = 7
    kept.write_text(json.dumps(seen))
    with archiver(stack):
        (problem,) = output(stack, "audit", "verify", code=1)["problems"]
    assert f"{REVOCATIONS} lost messages" in problem["message"]

    kept.write_text("")
    with archiver(stack):
        await eventually(kept.read_text)

    kept.write_text(json.dumps(seen | {"issuer": "capneg:other"}))
    assert "another broker" in stack.cli("archiver", code=2).stderr


async def test_a_provider_whose_descriptor_was_lost_advertises_again(stack, planner, coder):
    async with stack.store() as store:
        await on_stream(store, "PURGE", stream_of(DOCUMENTS))
        for pid in stack.info["pids"]["workers"]:
            os.kill(pid, signal.SIGKILL)
        await begin_epoch(store, Loss("a test", 0), 0)
    assert await planner.negotiate(coder.name, needing(planner))


async def test_expired_grants_leave_the_carried_and_a_reader_misses_no_live_one(
    stack, planner, coder
):
    await coder.advertise(offering(coder, "read_file", "bash", ttl="1d"))
    lasting = []
    for _ in range(20):
        lasting += [
            await planner.negotiate(coder.name, needing(planner) | {"ttl": "5h"}) for _ in range(15)
        ]
        await negotiate_many(planner, coder, 30)
    async with stack.store() as store:
        mover, _ = mover_of(stack, store)
        (log,), now = await mover.history.logs(), time.time()
        assert await mover.archive(log, 900, now)
        await mover.free(log, now)
        await cleanup.free_carried(store, mover.ledger, 0, now)
        assert len(await mover.ledger.carried(0).extent()) == 300 + 480

        reading = mover.ledger.read_carried(0)
        seen = [await anext(reading) for _ in range(10)]
        with mock.patch("time.time", return_value=now + 7200):
            await cleanup.free_carried(store, mover.ledger, 0, now + 7200)
        assert len(await mover.ledger.carried(0).extent()) == 300
        seen += [entry async for entry in reading]
    assert {signed_part(entry).id for entry in seen} >= {grant.id for grant in lasting}
    assert len(output(stack, "revoke", "--agent", planner.name)["revoked"]) == 300


async def test_many_revocations_are_archived_and_only_the_expired_leave(stack, planner, coder):
    await coder.advertise(offering(coder, "read_file", ttl="1d"))
    events, grants = planner.events(), []
    for ttl in ["1m", "5h"] * 10:
        grants.append(await planner.negotiate(coder.name, needing(planner) | {"ttl": ttl}))
        await planner.revoke(grants[-1])
    async with stack.store() as store:
        (mover, _), later = mover_of(stack, store), time.time() + 7200
        with mock.patch("time.time", return_value=later):
            await cleanup.free_revocations(store, mover, later)
            assert (await AuditCapacity.of(store, REVOCATIONS)).records == 20
            with mock.patch.object(cleanup, "MOST_IN_A_STREAM", 0):
                for _ in range(2):
                    await cleanup.free_revocations(store, mover, later)
        assert (await AuditCapacity.of(store, REVOCATIONS)).records == 10
    guard = await coder.guard()
    assert {verdict(guard, grant) for grant in grants[1::2]} == {"revoked"}
    with archiver(stack):
        await planner.revoke(last := await planner.negotiate(coder.name, needing(planner)))
        revoked = [each.grant_id for each in await take(events, 42) if each.type == "revoked"]
        assert revoked == [each.id for each in (*grants, last)]
        check_history(stack, 21)


async def test_heavy_segments_lend_their_documents_and_outlast_the_borrowers(stack, planner, coder):
    await negotiate_many(planner, coder, 20)
    await negotiate_many(planner, coder, 20)
    async with stack.store() as store:
        mover, storage = mover_of(stack, store)
        (log,), now = await mover.history.logs(), time.time()
        with mock.patch("capneg_ops.archive.mover._LENDS_FROM_BYTES", 0):
            for through in (20, 40):
                assert await mover.archive(log, through, now)
        await mover.free(log, now)
        await on_stream(store, "PURGE", stream_of(DOCUMENTS))
        first, second = (each.segment for each in await mover.listed(log))
        data = gzip.decompress((stack.folder / "archive" / second.content.name).read_bytes())
        assert ([each.content for each in second.lenders], b'"document"' in data) == (
            [first.content],
            False,
        )
        between = (first.last_time + second.last_time) / 2 + await cleanup.kept_for(store, log)
        await cleanup.expire_segments(store, mover, storage, log, between)
        await cleanup.check_files(store, mover, storage, between + 3600)
    with archiver(stack):
        assert output(stack, "replay")["same"] == 20


async def test_nothing_is_purged_on_the_word_of_one_who_lacks_the_seal(stack, planner, coder):
    await negotiate_many(planner, coder, 10)
    async with stack.store() as store:
        mover, _ = mover_of(stack, store)
        forger, _ = mover_of(stack, store)
        forger.seal = PrivateKey.generate()
        (log,) = await mover.history.logs()
        assert await forger.archive(log, 10, time.time())
        config = (await on_stream(store, "INFO", DECISIONS))["config"]
        note = forger.seal.frame("remaking", upgrade._Remaking(config, 10)).decode()
        await store.put(STATUS, remaking_key(DECISIONS), upgrade._SealedRemaking(note))
        await upgrade.resume(store, mover.seal)
        await mover.free(log, time.time())
        assert await log.in_stream() == range(1, 11)
        assert await mover.archive(log, 10, time.time())
        await mover.free(log, time.time())
        assert await log.in_stream() == range(11, 11)


async def test_a_stream_that_comes_back_empty_goes_on_after_the_archive(stack, planner, coder):
    await negotiate_many(planner, coder, 20)
    async with stack.store() as store:
        mover, _ = mover_of(stack, store)
        (log,) = await mover.history.logs()
        assert await mover.archive(log, 15, time.time())
        await mover.free(log, time.time())
        config = (await on_stream(store, "INFO", DECISIONS))["config"]
        await on_stream(store, "DELETE", DECISIONS)
        await on_stream(store, "CREATE", DECISIONS, config)

        async def has_noticed():
            return (await stored_epochs(store)).current

        await until(has_noticed)
    # Those that replace them have the new epoch from the start.
    for pid in stack.info["pids"]["workers"]:
        os.kill(pid, signal.SIGKILL)

    async def waits():
        with pytest.raises(capneg.Unavailable) as refusal:
            await planner.negotiate(coder.name, needing(planner), timeout=2)
        return "waits for the archiver" in str(refusal.value)

    await until(waits)
    with archiver(stack):
        await planner.negotiate(coder.name, needing(planner))
        assert [each["sequence"] for each in output(stack, "audit", "list")] == [*range(1, 17)]


async def test_attempts_that_fail_leave_the_files_of_only_one(stack, planner, coder):
    await negotiate_many(planner, coder, 10)
    async with stack.store() as store:
        mover, _ = mover_of(stack, store)
        (log,) = await mover.history.logs()
        with mock.patch.object(mover.ledger, "carry", side_effect=capneg.Unavailable("no")):
            for through in range(5, 10):
                with pytest.raises(capneg.Unavailable):
                    await mover.archive(log, through, time.time())
        assert await mover.archive(log, 10, time.time())
    assert len(files(stack)) == 2
