"""A message that is no record stops no reader, and never leaves a grant that cannot be revoked."""

import json

import pytest

import capneg
from capneg_ops.admin.control import controlling
from capneg_schemas.encoding import encode
from capneg_schemas.records import CallBatch, Revocation
from capneg_workers.store.grants import notices_of, revocations_of
from capneg_workers.store.history import read_reports
from capneg_workers.store.layout import CALL_SUBJECT, REVOCATION_SUBJECT
from tests.support.documents import needing
from tests.support.guards import denial, verdict
from tests.support.waiting import take, until

ANOTHER = Revocation(
    grant_id="0" * 32, requester="a", provider="b", expires_at=0, time=0, cause="offer", reason=""
)
JUNK = {
    "empty": b"",
    "binary": b"\xff\x00",
    "deep": b"[" * 100_000,
    "incomplete": b'{"format": 1}',
    "misfiled": encode(ANOTHER),
}


@pytest.mark.parametrize("junk", [*JUNK.values(), b'{"format": 2}'], ids=[*JUNK, "newer"])
async def test_whatever_takes_the_place_of_a_revocation_revokes(stack, join, coder, junk):
    lead, tester = await join("planner-lead"), await join("tester")
    kept, hit, later = [await lead.negotiate(coder.name, needing(lead)) for _ in range(3)]
    child = await lead.delegate(hit, tester.name, needing(tester))
    guard = await coder.guard()
    async with controlling(stack.operator) as control:
        publish = control.store.jetstream.publish
        await publish(f"{REVOCATION_SUBJECT}.nobody", junk)
        await publish(revocations_of(lead.name, coder.name, "soon", "unknown"), junk)
        await publish(revocations_of(lead.name, coder.name, 1200, hit.id), junk)
        await denial(guard, hit)
        assert (await control.revoke(later.id, "after the junk")).is_settled

        # Only the sweep gives the child a revocation of its own.
        async def child_is_swept():
            return child.id in await control.ledger.revoked(provider=coder.name)

        await until(child_is_swept)

    fresh = await coder.guard()
    assert [verdict(fresh, g) for g in (kept, hit, child, later)] == ["allowed", *["revoked"] * 3]
    with pytest.raises(capneg.Denied, match="its revocation cannot be read"):
        await lead.delegate(hit, tester.name, needing(tester))


async def test_events_go_on_past_junk(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    events = planner.events()
    async with stack.store() as store:
        await store.jetstream.publish(notices_of(planner.name, coder.name), b"junk")
        subject = revocations_of(planner.name, coder.name, 1200, grant.id)
        await store.jetstream.publish(subject, b"junk")
    last = await planner.negotiate(coder.name, needing(planner))
    seen = []
    while ("agreed", last.id) not in seen:
        seen += [(event.type, event.grant_id) for event in await take(events, 1)]
    await events.aclose()
    assert seen[-3:-1] == [("capabilities_changed", None), ("revoked", grant.id)]


async def test_the_calls_are_read_past_junk(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    async with stack.store() as store:
        for junk in [*JUNK.values(), encode(CallBatch(coder.name, "no frame"))]:
            await store.jetstream.publish(f"{CALL_SUBJECT}.{coder.name}", junk)
        guard = await coder.guard()
        assert verdict(guard, grant) == "allowed"
        await guard.close()
        (report,) = [each async for each in read_reports(store) if each.agent == coder.name]
    assert [call.grant_id for call in report.calls] == [grant.id]
    listed = json.loads(stack.command("audit", "calls", "--json").stdout)
    assert grant.id in [call.get("grant_id") for call in listed]
