"""A store that goes back in time voids all earlier grants, and one that does not voids none."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
from unittest import mock
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import capneg
from capneg._client import ask_broker
from capneg_ops.bench.servers import addresses
from capneg_schemas.records import ArchiverStatus, Epochs
from capneg_schemas.wire import Confirm, RevocationList
from capneg_workers import (
    ARCHIVER,
    CALLS,
    DOCUMENTS,
    REVOCATIONS,
    STATUS,
    Loss,
    Witness,
    stored_epochs,
)
from capneg_workers.store import vouching
from capneg_workers.store.layout import CALL_SUBJECT, REVOCATION_SUBJECT
from tests.deployment.servers import HOST, KNOWS_SYNC_INTERVAL, agree, stop
from tests.faults.divergence import unless_nats_diverged
from tests.support.documents import offering
from tests.support.guards import denial, verdict
from tests.support.processes import CAPNEG, background, is_running
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import eventually, until


def up(parent):
    return running_stack(parent, OPEN_POLICY, "--workers", "1")


@contextlib.asynccontextmanager
async def pair(stack):
    if not stack.creds("coder").exists():
        stack.command("enroll", "planner", "coder")
    async with (
        stack.connect("planner", timeout=30) as planner,
        stack.connect("coder", timeout=30) as coder,
    ):
        await coder.advertise(offering(coder, "read_file"))
        yield planner, coder


async def epochs_of(stack):
    async with stack.store() as store:
        return (await stored_epochs(store)).epochs


def put_back(copy, folder):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


def overview(stack):
    address, token = stack.info["dashboard_url"].split("/?token=")
    request = Request(f"{address}/api/overview", headers={"Authorization": f"Bearer {token}"})
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        return json.load(response)


@pytest.mark.parametrize(
    ("part", "cause"),
    [("data/jetstream", "capneg-revocations lost"), ("data", "a copy"), ("", "a copy")],
)
async def test_an_earlier_copy_voids_all_grants_and_revoking_works_again(tmp_path, part, cause):
    with up(tmp_path) as stack:
        async with pair(stack) as (planner, coder):
            revoked, kept = await agree(planner, coder), await agree(planner, coder)
    shutil.copytree(stack.folder / part, tmp_path / "copy")
    with up(tmp_path) as stack:
        assert await epochs_of(stack) == ()
        async with pair(stack) as (planner, coder):
            forgotten = await agree(planner, coder)
            await planner.revoke(revoked)
    put_back(tmp_path / "copy", stack.folder / part)

    with up(tmp_path) as stack:
        async with pair(stack) as (planner, coder):
            guard = await coder.guard()
            assert {verdict(guard, grant) for grant in (revoked, kept, forgotten)} == {"revoked"}
            with pytest.raises(capneg.Denied, match="back in time"):
                guard.check(forgotten.token, caller="planner", tool="read_file")
            new = await agree(planner, coder)
            assert verdict(guard, new) == "allowed"
            stack.set_policy({"rules": []})
            await denial(guard, new)
        (gap,) = overview(stack)["gaps"]
        assert cause in gap["cause"]
        assert 0 < gap["lost_since"] < gap["began"]
        assert "back in time" in stack.log.read_text()
        (problem,) = json.loads(stack.command("audit", "verify", "--json", code=1).stdout)[
            "problems"
        ]
        assert (problem["kind"], cause in problem["message"]) == ("gap", True)
        stack.command("audit", "verify", "--since", gap["began"] // 1000 + 1)


async def test_a_copy_from_before_the_witness_voids_grants_only_where_there_was_one(
    tmp_path, monkeypatch
):
    (tmp_path / "no folder").touch()
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "no folder"))
        with up(tmp_path) as stack:
            assert "would go unnoticed" in stack.log.read_text()
    # As the release left it.
    for name in ("witness.json", "data/stamp", "archive/witness.json"):
        (stack.folder / name).unlink(missing_ok=True)
    shutil.copytree(stack.folder, copy := tmp_path / "elsewhere" / stack.folder.name)
    with up(tmp_path) as stack:
        assert await epochs_of(stack) == ()
    put_back(copy, stack.folder)
    with up(tmp_path) as stack:
        assert ["a copy" in each.cause for each in await epochs_of(stack)] == [True]
    with up(copy.parent) as stack:
        assert await epochs_of(stack) == ()


async def test_killing_voids_nothing_unless_the_machine_went_down_too(tmp_path):
    async def kill_all(stack):
        pids = [stack.process.pid, *stack.pids]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        stack.process.wait()
        await eventually(lambda: not any(map(is_running, pids)))

    def reboot():
        record = json.loads((path := stack.folder / "witness.json").read_text())
        path.write_text(json.dumps(record | {"boot": record["boot"] and "an earlier boot"}))

    with up(tmp_path) as stack:
        async with pair(stack) as (planner, coder):
            grant = await agree(planner, coder)
            os.kill(stack.pids[0], signal.SIGKILL)
            await planner.revoke(await agree(planner, coder))
        await kill_all(stack)
    with up(tmp_path) as stack:
        assert await epochs_of(stack) == ()
    reboot()
    with up(tmp_path) as stack:
        async with pair(stack) as (_, coder):
            assert verdict(await coder.guard(), grant) == "allowed"
        await kill_all(stack)
    reboot()
    with up(tmp_path) as stack:
        async with pair(stack) as (_, coder):
            assert verdict(await coder.guard(), grant) == "revoked"
        assert ["went down" in each.cause for each in await epochs_of(stack)] == [True]


@pytest.fixture
def lone(site):
    """One NATS of the operator's own. Yields what restarts it, with a step in between."""
    port, redis = site.ports(2)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:{redis}")
    site.redis(redis)
    site.nats(port)

    def restart(step):
        stop(site.processes[port])
        step(site.folder / f"data-{port}", site.folder / "copy")
        site.nats(port)

    return restart


def roll_back(data, copy):
    put_back(copy, data)


def lose_messages(data, copy):
    """As a power cut can: the consumers' files reached the disk, and the messages did not."""
    for folder in data.glob("jetstream/*/streams/*/msgs"):
        put_back(copy / folder.relative_to(data), folder)


async def test_workers_that_outlive_a_loss_begin_one_epoch_and_no_guard_misses_a_revocation(
    site, lone
):
    site.worker(), site.worker()
    async with site.pair() as (planner, coder):
        guard, old = await coder.guard(), await agree(planner, coder)
        await asyncio.to_thread(lone, shutil.copytree)
        await planner.revoke(old)
        forgotten = await agree(planner, coder)
        place = (await ask_broker(coder, Confirm, RevocationList, after=0, complete=False)).after
        async with site.stack.store() as store:
            asked = await store.bus.subscribe("capneg-store.inbox.>")
            # Each worker lists the streams once in a look, so by then one has ended a whole look.
            listed = 0
            while listed < 5:
                listed += b"stream_names_response" in (await asked.next_msg(30)).data
        await asyncio.to_thread(lone, roll_back)
        await denial(guard, forgotten)

        # The sequence of the guard's place is used again. A released guard only hands that back.
        new = await agree(planner, coder)
        await planner.revoke(new)
        late = await ask_broker(coder, Confirm, RevocationList, after=place, complete=True)
        assert {each.grant_id for each in late.revoked} >= {new.id}
        assert verdict(await coder.guard(), old) == "revoked"
    assert len(await epochs_of(site.stack)) == 1


async def test_a_new_worker_notices_a_sweep_queue_that_is_ahead(site, lone):
    stop_worker = site.worker()
    async with site.pair() as (planner, coder):
        old = await agree(planner, coder)
        await asyncio.to_thread(lone, shutil.copytree)
        await planner.revoke(old)
        for _ in range(2):
            await asyncio.to_thread(site.stack.set_policy, OPEN_POLICY)
        stop_worker()
        await asyncio.to_thread(lone, lose_messages)
        site.worker()
        guard, new = await coder.guard(), await agree(planner, coder)
        assert verdict(guard, new) == "allowed"
        # A later NATS may move such a queue back by itself, which leaves no trace.
        assert verdict(guard, old) == "revoked" or KNOWS_SYNC_INTERVAL
        await asyncio.to_thread(site.stack.set_policy, {"rules": []})
        await denial(guard, new)


async def test_a_worker_serves_only_once_the_archiver_has_looked(site, lone):
    def archiver():
        words = [CAPNEG, "archiver", "--dir", site.stack.folder, "--archive", archive]
        return background(words, site.folder / "archiver.log")

    def has_marked():
        path = archive / "witness.json"
        marks = json.loads(path.read_text())["marks"]["streams"] if path.exists() else {}
        return marks.get(REVOCATIONS, {}).get("sequence")

    archive, stop_worker = site.folder / "archive", site.worker()
    async with site.pair() as (planner, coder):
        grant = await agree(planner, coder)
        with archiver():
            async with site.stack.store() as store:
                await until(lambda: store.get(STATUS, ARCHIVER))
            await asyncio.to_thread(lone, shutil.copytree)
            await planner.revoke(grant)
            await eventually(has_marked)
        stop_worker()
        await asyncio.to_thread(lone, roll_back)
        starting = asyncio.create_task(asyncio.to_thread(site.worker))
        with archiver():
            await starting
            assert len(await epochs_of(site.stack)) == 1
            assert verdict(await coder.guard(), grant) == "revoked"


async def test_without_its_archiver_only_the_first_worker_waits(site, lone, monkeypatch, caplog):
    monkeypatch.setattr(vouching, "_WAIT_SECONDS", 0)
    async with site.stack.store() as store:
        await store.put(STATUS, ARCHIVER, ArchiverStatus(0, "archive"))
    site.worker(), site.worker()
    assert caplog.text.count("no archiver has checked the store") == 1


class Kept:
    marks = None

    async def load(self):
        return self.marks

    async def save(self, marks):
        self.marks = marks


async def test_a_sequence_that_was_used_again_is_noticed(site, lone):
    async def write_and_look(count):
        async with site.stack.store() as store:
            for _ in range(count):
                await store.jetstream.publish(f"{CALL_SUBJECT}.coder", b"x")
            return await Witness(store, memory).look()

    memory = Kept()
    await write_and_look(1)
    lone(shutil.copytree)
    assert (await write_and_look(1)).epoch == 0
    lone(roll_back)
    after = await write_and_look(2)
    assert after.epoch > 0
    assert after.streams[CALLS].sequence == 3
    assert (await write_and_look(0)).epoch == after.epoch


async def test_a_purged_end_is_no_mark_and_an_idle_look_reads_no_message_of_a_log(site, lone):
    async with site.stack.store() as store:
        witness = Witness(store)
        await store.jetstream.publish(f"{CALL_SUBJECT}.coder", b"x")
        mark = (await witness.look()).streams[CALLS]
        await store.jetstream.publish(f"{CALL_SUBJECT}.coder", b"x")
        await store.jetstream.purge_stream(CALLS)
        assert (await witness.look()).streams[CALLS] == mark
        with mock.patch.object(store.bus, "request", wraps=store.bus.request) as request:
            assert (await witness.look()).epoch == 0
        read = [call.args[0] for call in request.call_args_list if "MSG.GET" in call.args[0]]
        assert read == ["$JS.API.STREAM.MSG.GET.KV_capneg-config"]


@pytest.mark.parametrize("stream", ["KV_capneg-config", "capneg-revocations"])
async def test_a_witness_does_not_vouch_without_an_essential_stream(site, lone, stream):
    async with site.stack.store() as store:
        witness = Witness(store)
        await witness.vouch()
        await store.jetstream.delete_stream(stream)
        for step in (witness.look, witness.vouch):
            with pytest.raises(capneg.Unavailable):
                await step()


@pytest.mark.parametrize("kept", [0, 1])
async def test_messages_that_nats_still_counts_are_missed_once(site, lone, kept):
    """A recent NATS takes its last sequence from an index, which may outlive the messages."""

    def cut(data, _):
        (block,) = data.glob(f"jetstream/*/streams/{REVOCATIONS}/msgs/*.blk")
        os.truncate(block, block.stat().st_size * kept // 3)

    async def look():
        async with site.stack.store() as store:
            return (await Witness(store, memory).look()).epoch

    memory = Kept()
    async with site.stack.store() as store:
        for _ in range(3):
            await store.jetstream.publish(f"{REVOCATION_SUBJECT}.none", b"x")
    assert await look() == 0
    lone(cut)
    assert (epoch := await look()) > 0
    lone(lambda *_: None)
    assert await look() == epoch


async def test_a_value_is_kept_at_a_sequence_that_the_lost_tail_had_replaced(site, lone):
    async def put(keys):
        async with site.stack.store() as store:
            await Witness(store, memory).look()
            for key in keys:
                await store.put(DOCUMENTS, key, Epochs())
            await Witness(store, memory).look()
            return [await store.get(DOCUMENTS, key) for key in keys]

    def cut(data, copy):
        (block,) = data.glob(f"jetstream/*/streams/KV_{DOCUMENTS}/msgs/*.blk")
        shutil.copy(copy / block.relative_to(data), block)

    memory = Kept()
    await put("ab")
    lone(shutil.copytree)
    await put("cccc")
    lone(cut)
    assert all(await put("defg"))


async def test_an_epoch_whose_sync_failed_is_not_begun_again(site, lone):
    async with site.stack.store() as store:
        witness = Witness(store)
        failing = mock.patch.object(store, "sync", side_effect=capneg.Unavailable("no sync"))
        with failing, pytest.raises(capneg.Unavailable):
            await witness.look(loss=Loss("a test", 0))
        await witness.look()
    assert len(await epochs_of(site.stack)) == 1


async def test_elections_in_a_cluster_void_nothing(site):
    ports, routes, (redis,) = site.ports(3), site.ports(3), site.ports(1)
    site.set_up(addresses(ports, "nats://"), f"redis://{HOST}:{redis}")
    site.redis(redis)

    def start(index):
        peers = addresses(routes, "nats://")
        listen = f"{HOST}:{routes[index]}"
        site.nats(ports[index], f'cluster {{ name: c, listen: "{listen}", routes: [{peers}] }}')

    async def replicated():
        with contextlib.suppress(AssertionError):
            return await asyncio.to_thread(site.stack.command, "store", "replicas", 3)

    for index in range(3):
        start(index)
    await until(replicated, 120)
    site.worker()
    with unless_nats_diverged(site.folder):
        async with site.pair() as (planner, coder):
            grant = await agree(planner, coder)
            for port in ports:
                site.processes[port].send_signal(signal.SIGSTOP)
                try:
                    await planner.revoke(
                        await until(lambda: retried(planner, coder), 120), timeout=60
                    )
                finally:
                    site.processes[port].send_signal(signal.SIGCONT)
                await until(replicated, 120)
            assert verdict(await coder.guard(), grant) == "allowed"
        assert await epochs_of(site.stack) == ()


async def retried(planner, coder):
    with contextlib.suppress(capneg.Unavailable):
        return await agree(planner, coder)
