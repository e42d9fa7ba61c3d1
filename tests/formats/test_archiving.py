"""A release's logs deny purging. The archiver makes them anew, and can be killed meanwhile."""

import pytest

from capneg_ops.jetstream import on_stream, update_stream
from capneg_ops.stack.network import free_ports
from capneg_schemas.errors import InvalidInput
from capneg_workers import CALLS, DECISIONS, REVOCATIONS
from tests.archive.support import archived_through, archiver, output
from tests.formats.release import as_then
from tests.support.documents import needing
from tests.support.processes import CAPNEG, background
from tests.support.stack import Stack
from tests.support.waiting import PATIENCE, until, wait_for

pytestmark = pytest.mark.environment

UPGRADE = "capneg_ops.archive.upgrade"
STEPS = {
    # The first four lift the limits.
    "closing": (UPGRADE, "update_stream", 5),
    "noting": (UPGRADE, "stream_names", 2),
    "deleting": (UPGRADE, "on_stream", 6),
    "making": (UPGRADE, "on_stream", 7),
    "advancing": (UPGRADE, "purge_through", 1),
}


@pytest.fixture
def stack(release, tmp_path):
    folder, log = release.stack_on(tmp_path / "stack", *free_ports(4)), tmp_path / "up.log"
    up = [CAPNEG, "up", "--dir", folder, "--workers", "1", "--no-archiver"]
    with background(up, log) as process:
        wait_for(lambda: process.poll() is not None or (folder / "stack.json").exists())
        assert process.poll() is None, log.read_text()
        yield Stack(folder, process, log)


@pytest.mark.parametrize("step", STEPS)
async def test_all_that_was_stored_is_archived_whole(release, stack, step):
    listings = release.expected["listings"]
    count = len(listings["audit list"])
    async with stack.store() as store:
        for name in (DECISIONS, CALLS):
            used = (await on_stream(store, "INFO", name))["state"]["bytes"]
            await update_stream(store, name, max_bytes=used + 2000)
    with archiver(stack, dies_after=STEPS[step]) as process:
        assert process.wait(PATIENCE) == -9
    # Any command makes the streams that are missing, and must not make this one from 1.
    stack.command("agents")

    with archiver(stack):
        async with stack.store() as store:

            async def are_purgeable():
                try:
                    found = [await on_stream(store, "INFO", name) for name in (DECISIONS, CALLS)]
                except InvalidInput:
                    return False
                configs = [each["config"] for each in found]
                return not any(c["deny_purge"] or "closed" in c["subjects"][0] for c in configs)

            await until(are_purgeable)
            assert (await on_stream(store, "INFO", REVOCATIONS))["config"]["max_bytes"] == -1
        await archived_through(stack, count)
        for words in ("audit list", "audit calls"):
            assert as_then(output(stack, *words.split()), listings[words]) == listings[words]
        for each in listings["audit list"]:
            assert output(stack, "audit", "show", each["id"])["sequence"] == each["sequence"]

        async with stack.connect("coder") as coder, stack.connect("tester", timeout=30) as tester:
            offer = {"agent": "coder"} | release.expected["offers"]["coder"]
            await coder.advertise(offer, timeout=30)
            grant = await tester.negotiate("coder", needing(tester))
        assert output(stack, "audit", "show", grant.id)["sequence"] == count + 1
        report = output(stack, "audit", "verify", "--against", release.folder / "audit.jsonl")
        assert report["records"] == output(stack, "replay")["same"] == count + 1
