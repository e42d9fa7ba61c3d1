"""`connect_sync` does all that `connect` does, from any thread."""

import asyncio

import pytest

import capneg
from tests.support.guards import verdict
from tests.support.waiting import wait_for

OFFER = {"version": "1", "tools": ["read_file", "bash"]}
REQUEST = {"require": {"tools": ["read_file"]}}


@pytest.fixture
def pair(stack):
    names = [asyncio.run(stack.enrol(prefix))[0] for prefix in ("planner", "coder")]
    with (
        capneg.connect_sync(stack.creds(names[0]), timeout=30) as planner,
        capneg.connect_sync(stack.creds(names[1]), timeout=30) as coder,
    ):
        coder.advertise(OFFER)
        yield planner, coder


def test_a_grant_is_negotiated_checked_and_revoked(pair):
    planner, coder = pair
    guard, events = coder.guard(), planner.events()
    grant = planner.negotiate(coder.name, REQUEST)
    assert [verdict(guard, grant, tool=t) for t in ("read_file", "bash")] == [
        "allowed",
        "not_granted",
    ]
    assert guard.authorize(grant.token, caller=planner.name, tool="read_file").grant_id == grant.id
    assert next(events).grant_id == grant.id
    planner.revoke(grant)
    assert next(events).type == "revoked"
    wait_for(lambda: verdict(guard, grant) == "revoked")
    with planner.lease(coder.name, REQUEST) as lease:
        assert verdict(guard, lease.grant) == "allowed"
    assert lease.ended
