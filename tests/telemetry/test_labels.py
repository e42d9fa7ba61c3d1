"""No agent can make a new series."""

import re

import pytest
from opentelemetry.sdk.resources import Resource

from capneg_schemas.documents import Policy, Request, convert
from capneg_workers.telemetry import labels
from capneg_workers.telemetry.labels import OutcomeLabels
from capneg_workers.telemetry.metrics import MOST_RESULTS, Metrics
from tests.support.documents import decide, needing, offering
from tests.support.guards import verdict
from tests.support.waiting import eventually
from tests.support.wire import now

POLICY = convert({"rules": [{"name": "ours", "min_versions": {"acme": "2.0"}}]}, Policy, "")


@pytest.mark.parametrize(
    ("name", "asked", "offered", "expected"),
    [
        ("mcp", "2025-06-18", "2025-06-18", ("mcp", "2025-06-18")),
        ("mcp", "2031-01-01", "2031-01-01", ("mcp", "other")),
        ("a2a", "1", "v1.0.0+build7", ("a2a", "1.0")),
        ("acme", "2", "2", ("acme", "2.0")),
        ("minted", "1.0", "1.0", ("other", "other")),
        ("a2a", "0.3", "1.0", ("a2a", "none")),
        ("minted", "1", "2", ("other", "none")),
    ],
)
def test_a_protocol_is_named_only_if_capneg_or_the_policy_knows_it(name, asked, offered, expected):
    request, offer = ({"protocols": [{"name": name, "versions": [v]}]} for v in (asked, offered))
    asking = convert({"agent": "planner"} | request, Request, "")
    assert labels.protocol_of(decide(request, offer), asking, POLICY) == expected


@pytest.mark.parametrize(
    ("asking", "reason"),
    [
        ({"require": {"tools": ["bash"]}}, "none"),
        ({"want": {"tools": ["bash:git", "fly"]}}, "not_offered"),
        ({"require": {"tools": ["fly"]}, "fallback": [{"require": {}}]}, "fallback"),
        ({"options": {"auth": ["mtls"]}}, "no_common_option"),
    ],
)
def test_the_reason_is_the_first_thing_that_was_lost(asking, reason):
    assert labels.reason_for(decide(asking, {"tools": ["bash"]})) == reason


async def test_an_agents_words_reach_no_label(stack, wire, join):
    coder, before = await join("coder"), stack.metrics()
    protocols = [{"name": "minted", "versions": ["1-minted"]}]
    await coder.advertise(offering(coder, "read_file", protocols=protocols))
    after = {"capneg-after": "minted"}
    for request in (needing(wire), needing(wire, "minted"), {"minted": 1}):
        message = wire.negotiation(coder.name, request | {"protocols": protocols})
        await wire.send_frame(wire.frame(message), headers=after)
    await wire.send_frame(wire.frame(wire.message("minted")))
    call = {"time": now(), "grant_id": None, "caller": None, "items": [], "denied": "minted"}
    await wire.send(wire.message("report", key="k" * 16, calls=[call], lost=0))
    farewell = wire.frame(wire.message("give_up"))
    await wire.connection.publish(wire.subject("give_up"), farewell, headers=after)

    await eventually(lambda: (stack.metrics() - before)["capneg_negotiations_total", "unavailable"])
    change = stack.metrics() - before
    assert change["capneg_outcomes_total", "agreed", "none", "other", "none", "other"] == 1
    assert change["capneg_retries_total", "other"] == 3
    assert change["capneg_guard_denials_total", "enforced", "other"] == 1
    assert not re.search(f"minted|{wire.name}|{coder.name}", str(change))


async def test_a_real_guards_denials_and_revocations_are_counted(stack, planner, coder):
    guard, before = await coder.guard(max_silence=5), stack.metrics()
    grant = await planner.negotiate(coder.name, needing(planner))
    assert verdict(guard, grant, tool="bash") == "not_granted"
    await planner.revoke(grant.id)
    expected = [("capneg_revocation_lag_seconds_count", stage) for stage in ("pushed", "confirmed")]
    expected += [("capneg_guard_denials_total", "enforced", "not_granted")]
    await eventually(lambda: set(expected) <= set(stack.metrics() - before))


def test_each_denial_of_a_guard_has_its_own_label():
    assert {
        *("bad_token", "bad_signature", "unsupported_version", "wrong_provider", "expired"),
        *("revoked", "unconfirmed", "no_holder", "wrong_holder", "bad_proof", "busy", "not_loaded"),
        *("not_granted", "over_limit", "tool_changed", "bad_amount", "needs_authorize"),
        *("over_budget", "needs_confirmation", "forked", "closed"),
    } <= labels.DENIALS


def test_past_the_cap_on_series_the_totals_stay_right():
    metrics = Metrics(Resource.get_empty())
    for number in range(MOST_RESULTS + 50):
        metrics.count_negotiation(OutcomeLabels("agreed", f"type-{number}", "none"))
    families = {family.name: family.samples for family in metrics.registry.collect()}
    assert len(families["capneg_outcomes"]) == MOST_RESULTS + 1
    for name in ("capneg_outcomes", "capneg_negotiations"):
        assert sum(sample.value for sample in families[name]) == MOST_RESULTS + 50
