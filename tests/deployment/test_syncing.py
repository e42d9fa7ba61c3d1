"""What is acknowledged is on disk, and a disk that was full needs no operator."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock
from urllib.error import HTTPError

import pytest
from nats.js.errors import ServiceUnavailableError

from capneg import Unavailable
from capneg._client import verifier_of
from capneg_ops.admin.folder import Folder
from capneg_ops.stack import supervisor
from capneg_ops.stack.disk import StreamFiles
from capneg_ops.stack.network import Exposure
from capneg_schemas.documents import Policy, convert
from capneg_schemas.wire import Confirm, RevocationList, RevocationNews
from capneg_workers import (
    CALLS,
    REVOCATIONS,
    ROSTERS,
    SYNC_SUBJECT,
    Registry,
    StreamReader,
    open_store,
    stream_of,
)
from capneg_workers.store.layout import CALL_SUBJECT
from tests.deployment.servers import HOST, KNOWS_SYNC_INTERVAL, agree
from tests.deployment.test_going_back import epochs_of, overview, pair, up
from tests.support.guards import verdict
from tests.support.processes import ROOT, background, frozen
from tests.support.stack import OPEN_POLICY
from tests.support.waiting import eventually, wait_for


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with up(tmp_path_factory.mktemp("syncing")) as running:
        yield running


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
async def test_a_revocation_or_a_change_is_flushed_before_its_reply(stack, tmp_path):
    def flushes(stream):
        pattern = rf"sync\(\d+<.*/{stream}/msgs/\d+\.blk>"
        return len(re.findall(pattern, trace.read_text()))

    trace, log = tmp_path / "trace", tmp_path / "log"
    strace = ["strace", "-f", "-y", "-e", "trace=fsync", "-o", trace, "-p", stack.process.pid]
    with background(strace, log) as tracer:
        wait_for(lambda: tracer.poll() is not None or "attached" in log.read_text())
        if tracer.poll() is not None:
            pytest.skip(f"strace may not attach: {log.read_text()}")
        async with pair(stack) as (planner, coder):
            assert flushes("KV_capneg-agents") >= 1
            assert flushes("KV_capneg-rosters") >= 1
            for count in range(1, 21):
                await planner.revoke(await agree(planner, coder))
                assert flushes("capneg-revocations") >= count
        before = flushes("KV_capneg-config")
        stack.set_policy(OPEN_POLICY)
        assert flushes("KV_capneg-config") > before
        assert flushes("capneg-decisions") == 0


async def test_a_change_that_up_does_not_confirm_fails_and_so_does_its_repeat(stack):
    (name,) = await stack.enrol("planner")
    async with stack.store() as store:
        registry = Registry(store)
        enrolment = await registry.enrolment(name)
        with frozen(stack.process.pid):
            outcomes = await asyncio.gather(
                registry.enrol(enrolment),
                registry.edit_holds(lambda held: held),
                return_exceptions=True,
            )
    assert [type(each) for each in outcomes] == [Unavailable] * 2
    assert "on disk" in str(outcomes[0])


async def test_only_the_reply_waits_for_up_and_its_failure_names_it(stack):
    async with pair(stack) as (planner, coder):
        grant, pushed = await agree(planner, coder), asyncio.Event()
        channel = verifier_of(await coder.guard())._channel
        await channel.listen("revocations", RevocationNews, lambda _: pushed.set())
        with frozen(stack.process.pid):
            revoking = asyncio.create_task(planner.revoke(grant, timeout=4))
            await asyncio.wait_for(pushed.wait(), 10)
            assert not revoking.done()
            with pytest.raises(Unavailable, match="`capneg up` did not confirm"):
                await revoking
        await planner.revoke(grant)


async def test_a_slow_sync_of_the_rosters_holds_up_no_revocation(tmp_path):
    def slow(files, streams=None):
        if streams == (rosters,):
            is_flushing.set()
            may_end.wait(30)
        flush(files, streams)

    rosters, flush = stream_of(ROSTERS), StreamFiles.flush
    is_flushing, may_end = threading.Event(), threading.Event()
    policy = convert(OPEN_POLICY, Policy, "policy")
    running = supervisor.running_stack(
        Folder(tmp_path / "stack"), policy, 1, Exposure(), archiving=supervisor.Archiving(False)
    )
    async with running as local, open_store(local.operator.store, "test") as store:
        with mock.patch.object(StreamFiles, "flush", slow):
            waiting = asyncio.create_task(store.sync(rosters, seconds=30))
            try:
                await eventually(is_flushing.is_set)
                await store.sync(REVOCATIONS)
                assert not waiting.done()
            finally:
                may_end.set()
                await waiting


async def test_up_sends_no_reply_into_the_store(stack):
    async with stack.store() as store:
        before = await StreamReader(store, CALLS).last_sequence()
        await store.bus.publish(SYNC_SUBJECT, CALLS.encode(), f"{CALL_SUBJECT}.coder")
        await store.sync(CALLS)
        assert (await store.jetstream.publish(f"{CALL_SUBJECT}.coder", b"")).seq == before + 1


async def test_only_a_worker_needs_the_sweep_queues(stack):
    async with stack.store() as store:
        with mock.patch.object(
            store.jetstream, "consumer_info", side_effect=ServiceUnavailableError
        ):
            await store.prepare(needs_queues=False)
            with pytest.raises(Unavailable):
                await store.prepare(needs_queues=True)


def syncing(stack):
    return {each["sync"] for each in json.loads(stack.command("store", "status", "--json").stdout)}


def test_the_status_says_who_syncs(stack, site):
    assert syncing(stack) == {"up"}
    port, redis = site.ports(2)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:{redis}")
    with site.nats(port) as nats:
        try:
            assert syncing(site.stack) == {"no"}
            assert "sync_interval: always" in site.stack.command("store", "status").stdout
        finally:
            nats.terminate()
    if KNOWS_SYNC_INTERVAL:
        site.nats(port, jetstream="sync_interval: always")
        assert syncing(site.stack) == {"always"}
        (site.stack.folder / "state.json").unlink()
        assert syncing(site.stack) == {"unknown"}


def test_under_compose_a_nats_that_turns_unhealthy_exits(tmp_path):
    """The stand-in for wget passes one check, and fails the rest."""
    wget = tmp_path / "wget"
    wget.write_text(f"#!/bin/sh\nmkdir '{tmp_path}/checked'\n")
    wget.chmod(0o755)
    watchdog = ["sh", ROOT / "ops" / "compose" / "nats-watchdog.sh", "unused", "sleep", "60"]
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    with background(watchdog, tmp_path / "log", path) as process:
        assert process.wait(30) != 0
    assert "disk" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("failing", ["policy", "first revocation"])
def test_a_stack_comes_back_after_a_full_disk(tmp_path, failing):
    """This file runs as a script, with a small disk of its own."""
    unshare = ["unshare", "-rm"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    script = [*unshare, sys.executable, "-m", "tests.deployment.test_syncing", tmp_path, failing]
    with background(script, tmp_path / "log", {"PYTHONPATH": str(ROOT)}) as process:
        assert process.wait(150) == 0, (tmp_path / "log").read_text()


def fill_the_disk(stack):
    with (
        (filler := stack.folder / "filler").open("wb", buffering=0) as file,
        contextlib.suppress(OSError),
    ):
        while file.write(bytes(1 << 20)):
            pass
    return filler


async def survive_a_failed_first_write(stack):
    """NATS 2.15 counts it until it is restarted, if that is without a clean end."""
    async with pair(stack) as (planner, coder):
        kept, other = await agree(planner, coder), await agree(planner, coder)
        guard, filler = await coder.guard(), fill_the_disk(stack)
        assert "is full" in stack.command("revoke", other.id, code=3).stderr
        await eventually(lambda: "is full" in stack.log.read_text())
        channel, place = verifier_of(guard)._channel, 0
        # NATS 2.9 hangs meanwhile.
        with contextlib.suppress(Unavailable):
            place = (await channel.ask(Confirm, RevocationList, 5, after=0, complete=False)).after
        assert place == 0
        os.kill(stack.pids[0], signal.SIGKILL)
        filler.unlink()
        await eventually(lambda: "nats had stopped, and runs again" in stack.log.read_text())
        await planner.revoke(other)
        assert await epochs_of(stack) == ()
        guard = await coder.guard()
        assert (verdict(guard, kept), verdict(guard, other)) == ("allowed", "revoked")


async def survive_a_full_disk(stack):
    def dashboard():
        try:
            return overview(stack)["disk"] or ""
        except HTTPError as error:
            return error.read().decode()

    full = f"the disk that holds {stack.folder / 'data'} is full"
    async with pair(stack) as (planner, coder):
        kept, revoked = await agree(planner, coder), await agree(planner, coder)
        await planner.revoke(revoked)
        filler = fill_the_disk(stack)
        long = json.dumps({"rules": [{"name": f"rule-{number}"} for number in range(500)]})
        assert full in stack.command("policy", "set", "-", input=long, code=3).stderr
        await eventually(lambda: full in stack.log.read_text())
        assert full in dashboard()
        assert full in stack.command("policy", "set", "-", input=long, code=3).stderr

        filler.unlink()
        await eventually(lambda: "nats had stopped, and runs again" in stack.log.read_text())
        await planner.revoke(await agree(planner, coder))
        guard = await coder.guard()
        assert (verdict(guard, kept), verdict(guard, revoked)) == ("allowed", "revoked")
        stack.set_policy(OPEN_POLICY)
        assert await epochs_of(stack) == ()


if __name__ == "__main__":
    (disk := Path(sys.argv[1]) / "the stack").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "small", disk], check=True)
    with up(disk.parent) as running:
        survive = survive_a_full_disk if sys.argv[2] == "policy" else survive_a_failed_first_write
        asyncio.run(survive(running))
