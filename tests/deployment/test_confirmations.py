"""Confirmations outlast processes, lapse, are archived, and never come back from a backup."""

import asyncio
import json
import os
import signal
from functools import partial

import pytest

import capneg
from capneg._readers.credentials import read_credentials
from capneg_ops.archive.mover import Mover
from capneg_ops.archive.storage import Storage
from capneg_schemas.credentials import ArchiverCredentials
from capneg_schemas.wire import Authorize
from capneg_workers import CONFIRMATIONS, Confirmations, Registry, Witness
from tests.archive.support import archiver
from tests.support.confirming import Calls, answer, is_erased, waiting
from tests.support.documents import offering
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import eventually, until

POLICY = {
    "rules": [
        {"name": "all", "allow": EVERYTHING, "confirm_within": "2h"},
        {"name": "brief", "match": {"requester": "hasty*"}, "confirm_within": 4},
    ]
}


@pytest.fixture
def stack(tmp_path):
    with running_stack(tmp_path, POLICY, "--no-archiver") as running:
        yield running


async def test_requests_answers_and_uses_outlast_a_restart(tmp_path):
    async def calls_of(stack, coder, planner):
        await coder.advertise(offering(coder, "read_file"))
        return await Calls.of(planner, coder)

    with running_stack(tmp_path, POLICY) as stack:
        names = await stack.enrol("coder", "planner")
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            calls = await calls_of(stack, coder, planner)
            ids = [(await calls.denial({"n": n})).id for n in range(4)]
            for request_id, *flags in (ids[1],), (ids[2],), (ids[3], "--refuse"):
                await answer(stack, request_id, *flags)
            await calls.make({"n": 2})
    with running_stack(tmp_path, POLICY) as stack:
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            calls = await calls_of(stack, coder, planner)
            assert (await calls.denial({"n": 0})).id == ids[0]
            await calls.make({"n": 1})
            assert (await calls.denial({"n": 2})).id not in (None, *ids)
            assert (await calls.denial({"n": 3})).code == "confirmation_refused"
            await eventually(lambda: stack.metrics()["capneg_confirmations_waiting",] == 2 * 2)


async def test_a_wait_outlasts_every_worker(stack, planner, coder):
    call = asyncio.create_task((await Calls.of(planner, coder)).make({}, wait=600))
    (row,) = await until(partial(waiting, stack, planner))
    for pid in stack.info["pids"]["workers"]:
        os.kill(pid, signal.SIGKILL)
    await answer(stack, row["id"])
    await asyncio.wait_for(call, 30)


async def test_a_request_a_confirmation_and_a_refusal_all_lapse(stack, join, coder):
    hasty = await join("hasty")
    calls = await Calls.of(hasty, coder)
    ids = [(await calls.denial({"n": n})).id for n in range(3)]
    await answer(stack, ids[1])
    await answer(stack, ids[2], "--refuse")

    async def is_asked_again():
        return (await calls.denial({"n": 2})).code == "needs_confirmation"

    await until(is_asked_again)
    assert "has lapsed" in (await answer(stack, ids[0], code=2)).stderr
    for n in range(2):
        assert (await calls.denial({"n": n})).id not in (None, *ids)
    await until(partial(is_erased, stack, ids[0]))
    refusal = stack.command(
        "policy",
        "set",
        "-",
        input=json.dumps({"rules": [{"name": "a", "confirm_within": "25h"}]}),
        code=2,
    )
    assert "confirm_within: is more than 1d" in refusal.stderr


async def test_a_restore_brings_back_no_confirmation(stack, planner, coder, tmp_path):
    calls = await Calls.of(planner, coder)
    used, open_ = [(await calls.denial({"n": n})).id for n in range(2)]
    await answer(stack, used)
    await asyncio.to_thread(stack.command, "store", "backup", tmp_path / "backup.zip")
    await calls.make({"n": 0})
    await asyncio.to_thread(stack.restore, tmp_path / "backup.zip")

    assert await waiting(stack, planner) == []
    assert "is void" in (await answer(stack, open_, code=2)).stderr
    await coder.advertise(offering(coder, "read_file"))
    calls = await Calls.of(planner, coder)
    again = await calls.denial({"n": 0})
    assert (again.code, again.id != used) == ("needs_confirmation", True)
    await answer(stack, again.id)
    await calls.make({"n": 0})


async def test_a_confirmation_that_one_copy_gives_back_and_another_uses_is_gone(
    stack, planner, coder
):
    calls = await Calls.of(planner, coder)
    await answer(stack, (await calls.denial({})).id)
    (record,) = await stack.records(planner.name)
    fields = {"grant_id": record.id, "key": "k" * 16, "started": 0, "tool": "read_file"}
    message = coder._channel.message(Authorize, 5, fields | {"arguments": "{}"})
    async with stack.store() as store:
        one, other = (Confirmations(store, Registry(store)) for _ in range(2))

        async def over_budget():
            with pytest.raises(capneg.Denied, match="spent"):
                async with other.using(record, message):
                    raise capneg.Denied("spent")

        await over_budget()
        await calls.make({})
        await answer(stack, (await calls.denial({})).id)
        async with one.using(record, message):
            await over_budget()
    assert (await calls.denial({})).code == "needs_confirmation"


async def test_answers_are_archived_verified_and_kept_as_long_as_the_audit(stack, planner, coder):
    calls = await Calls.of(planner, coder)
    await answer(stack, (await calls.denial({})).id)
    await calls.make({})
    before = stack.command("audit", "confirmations", "--json").stdout
    stack.command("audit", "retention", "--keep", "forever")
    credentials = read_credentials(stack.folder / "archiver.creds", ArchiverCredentials)
    async with stack.store() as store:
        assert not (await store.jetstream.stream_info(CONFIRMATIONS)).config.max_age
        await (witness := Witness(store)).look()
        mover = Mover(store, Storage(str(stack.folder / "archive")), credentials)
        (log,) = [each for each in await mover.logs() if each.name == CONFIRMATIONS]
        assert await mover.archive(log, (await log.extent())[-1], 0)
        await mover.free(log, 0)
        assert not await log.in_stream()
        store.bus.stats["reconnects"] += 1
        assert (await witness.look()).epoch == 0
    await answer(stack, (await calls.denial({})).id)
    await calls.make({})
    with archiver(stack):
        steps = json.loads(stack.command("audit", "confirmations", "--json").stdout)
        assert (len(steps), steps[:3]) == (6, json.loads(before))
        stack.command("audit", "verify")
        segment = min((stack.folder / "archive").glob(f"{CONFIRMATIONS}.*"))
        segment.unlink()
        assert segment.name in stack.command("audit", "verify", code=1).stdout
