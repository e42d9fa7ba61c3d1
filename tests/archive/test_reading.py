"""Everything that reads the audit reads the archive too, and a live grant never needs it."""

import asyncio
import gzip
import json
import shutil
from types import SimpleNamespace

import pytest

import capneg
from capneg_ops.admin.control import controlling
from capneg_ops.dashboard.detail import describe_negotiation
from capneg_ops.dashboard.lists import GrantList
from capneg_ops.dashboard.negotiations import NegotiationList
from capneg_ops.dashboard.overview import RANGES, Overview
from capneg_ops.dashboard.search import Search
from capneg_ops.jetstream import on_stream
from capneg_schemas.wire import Cursor
from capneg_workers import CALLS, DECISIONS, SEGMENTS, EventFeed, History
from tests.archive.support import (
    POLICY,
    archived_through,
    archiver,
    bare_stack,
    check_history,
    negotiate_many,
    output,
    shrink,
)
from tests.support.commands import command
from tests.support.documents import needing, offering
from tests.support.guards import denial
from tests.support.waiting import eventually, take, until

COUNT, CHECKS = 604, 3000


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    async def fill(stack):
        await shrink(stack, 128 << 10)
        names = await stack.enrol("planner", "coder", "early", "delegate")
        async with (
            stack.connect(names[0], timeout=30) as planner,
            stack.connect(names[1]) as coder,
            stack.connect(names[2]) as early,
        ):
            await coder.advertise(offering(coder, "read_file", "bash", ttl="1d"))
            first = await early.negotiate(coder.name, needing(early))
            (event,) = await take(early.events(after="1.0.0.0.0"), 1)
            wish = {"agent": names[3], "require": {"tools": ["read_file"]}}
            child = await early.delegate(first, names[3], wish)
            wide = await early.negotiate(coder.name, needing(early, "bash") | {"ttl": "5h"})
            await negotiate_many(planner, coder, COUNT - 4)
            last = await early.negotiate(coder.name, needing(early))
            guard = await coder.guard()

            async def are_stored(count):
                return len(await stack.calls(coder.name)) == count

            for done in range(300, CHECKS + 1, 300):
                for _ in range(300):
                    guard.check(last.token, caller=early.name, tool="read_file")
                await until(lambda done=done: are_stored(done))
        await archived_through(stack, 400)
        grants = {"first": first, "child": child, "wide": wide, "last": last}
        stack.past = SimpleNamespace(names=names, cursor=event.cursor, **grants)

    with bare_stack(tmp_path_factory.mktemp("archive")) as running:
        with archiver(running):
            asyncio.run(fill(running))
        yield running


@pytest.fixture
def served(stack):
    with archiver(stack):
        yield stack


def segments(stack, stream=DECISIONS, kind="jsonl"):
    return sorted((stack.folder / "archive").glob(f"{stream}.*.{kind}.gz"))


def test_the_commands_read_across_both(served):
    stack, past = served, served.past
    check_history(stack, COUNT)
    assert [each["sequence"] for each in output(stack, "audit", "list")] == [*range(1, COUNT + 1)]
    for grant in (past.first, past.child, past.last):
        assert output(stack, "audit", "show", grant.id)["id"] == grant.id
        assert output(stack, "replay", grant.id)["result"] == "same"
    assert output(stack, "audit", "show", "0" * 32, code=2)["error"]["code"] == "not_found"
    assert len(segments(stack, CALLS)) > 1
    assert len(output(stack, "audit", "calls")) == CHECKS
    assert output(stack, "policy", "suggest")["grants"] == 484
    tested = output(
        stack, "policy", "test", "-", "--agent", past.names[3], input=json.dumps(POLICY)
    )
    assert (tested["records"], tested["unchanged"]) == (1, 1)
    usage = output(stack, "audit", "retention")
    assert usage["records"] + usage["archive"]["records"] == COUNT
    assert usage["archive"]["problem"] is None


async def test_a_look_up_by_id_reads_no_more_than_its_block(served):
    async with served.store() as store:
        history = History(store)
        await history.archive.catalog.refresh()
        for record_id, is_there in (served.past.wide.id, True), ("f" * 32, False):
            before = store.bus.stats["in_msgs"]
            assert bool(await history.find(record_id)) == is_there
            assert store.bus.stats["in_msgs"] - before < 60


def test_an_export_and_a_segment_verify_and_replay_with_no_broker(served, tmp_path):
    (keys := tmp_path / "keys.json").write_text(served.command("audit", "keys").stdout)
    export = served.command("audit", "export").stdout
    for text in (export, gzip.decompress(segments(served)[1].read_bytes()).decode()):
        count = text.count('\n{"type":"record"')
        verified = command("audit", "verify", "-", "--keys", keys, "--json", input=text)
        replayed = command("replay", "--from", "-", "--json", input=text)
        assert (
            json.loads(verified.stdout)["records"] == json.loads(replayed.stdout)["same"] == count
        )
    assert export.count('\n{"type":"record"') == COUNT
    assert "same" in command("replay", served.past.child.id, "--from", "-", input=export).stdout
    cut = command("replay", "--from", "-", input=export[: export.rindex('{"type":"seal"')], code=2)
    assert "cut off" in cut.stderr
    assert "zcat" in command("replay", "--from", segments(served)[0], code=2).stderr


async def test_the_dashboard_reads_across_both(served):
    async with controlling(served.operator) as control:
        listing, seen, before = NegotiationList(control.store), [], None
        while not seen or before:
            page = await listing.page(Search(), "", before)
            seen, before = seen + [row["sequence"] for row in page["rows"]], page["older"]
        assert seen == [*range(COUNT, 0, -1)]
        (row,) = (await listing.page(Search((served.past.first.id,)), "", None))["rows"]
        assert (await describe_negotiation(control, row["sequence"]))["survey"]
        assert (await GrantList(control.ledger).page(Search(), 0))["found"] == 484
        overview = Overview(control.store)

        async def counted():
            return not (seen := await overview.report(RANGES["24h"]))["counting"] and seen

        traffic = (await until(counted))["traffic"]
        assert traffic["total"]["decisions"] == COUNT
        assert sum(row["count"] for row in traffic["refusals"]) == 120


async def test_a_cursor_from_before_gets_every_later_event(served):
    past = served.past
    async with served.connect(past.names[2]) as early, served.connect(past.names[0]) as planner:
        events = await take(early.events(after=past.cursor), 2)
        assert [each.grant_id for each in events] == [past.wide.id, past.last.id]
        events = await take(planner.events(after=past.cursor), COUNT - 4)
        assert len({each.grant_id for each in events}) == COUNT - 4


@pytest.mark.parametrize("stream", [DECISIONS, CALLS])
@pytest.mark.parametrize("kind", ["jsonl", "index"])
def test_a_changed_or_missing_file_is_found(served, stream, kind):
    path = segments(served, stream, kind)[1]
    whole, middle = path.read_bytes(), path.stat().st_size // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    try:
        for data, found in (flipped, "edited"), (whole + b"x", "edited"), (None, "missing"):
            path.write_bytes(data) if data else path.unlink()
            problems = output(served, "audit", "verify", code=1)["problems"]
            assert any(p["kind"] == found and path.name in p["message"] for p in problems)
        reading = "list" if stream == DECISIONS else "calls"
        assert "audit verify" in served.command("audit", reading, code=1).stderr
    finally:
        path.write_bytes(whole)


async def test_a_lost_file_is_reported_and_never_passed_over_in_silence(stack, tmp_path):
    past, path = stack.past, segments(stack)[0]
    kept = shutil.move(path, tmp_path)
    try:
        with archiver(stack):
            # Not through a worker, which may remember what it has read.
            async with controlling(stack.operator) as control:
                feed = EventFeed(control.ledger, control.registry)
                with pytest.raises(capneg.InvalidInput, match=path.name):
                    await feed.page(Cursor.parse(past.cursor), past.names[2])
            shown = output(stack, "audit", "show", past.first.id, code=1)
            assert shown["error"]["code"] == "archive_damaged"
            usage = "audit", "retention"
            await eventually(lambda: path.name in stack.command(*usage).stdout)
    finally:
        shutil.move(kept, path)


async def test_without_the_archiver_a_read_says_so_and_grants_are_still_revoked(stack):
    past = stack.past
    assert "capneg archiver" in stack.command("audit", "list", code=3).stderr
    stack.redis().flushall()
    async with stack.connect(past.names[1]) as coder, stack.connect(past.names[2]) as early:
        guard = await coder.guard()
        assert past.first.id in {each["grant_id"] for each in output(stack, "grants")}
        await early.revoke(past.first)
        await denial(guard, past.first)

        async def is_child_revoked():
            return past.child.id not in {each["grant_id"] for each in output(stack, "grants")}

        await until(is_child_revoked)
        narrow = {"rules": [{"name": "less", "allow": {"tools": ["read_file", "other_*"]}}]}
        assert output(stack, "policy", "set", "-", input=json.dumps(narrow))["revoked"] == [
            past.wide.id
        ]
        assert len(output(stack, "revoke", "--agent", past.names[0])["revoked"]) == 480


@pytest.mark.parametrize("which", [2, 0])
async def test_a_segment_that_is_taken_from_the_catalog_is_missed(served, which):
    async with served.store() as store:
        history = History(store)
        await history.archive.catalog.refresh()
        listed = [e for e in history.archive.catalog.listed if e.segment.stream == DECISIONS][which]
        await on_stream(store, "MSG.DELETE", SEGMENTS, {"seq": listed.entry.sequence})
    problems = output(served, "audit", "verify", code=1)["problems"]
    places = {each["sequence"] for each in problems if each["kind"] == "missing"}
    assert places & {*range(listed.segment.first, listed.segment.last + 1)}
