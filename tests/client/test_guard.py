"""A guard lets through only the holder of a sound, live grant, and only for what it covers."""

import asyncio
import base64
import hashlib
import hmac
import json
import time
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from unittest import mock

import jwt
import pytest

import capneg
from capneg._client import call_log, shutdown, verifier_of
from capneg_schemas.signing import PrivateKey
from capneg_workers import read_reports
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import until

URL = "https://coder.test/mcp"
GET = {"method": "GET", "url": URL}


@pytest.fixture
async def guard(coder):
    return await coder.guard()


@pytest.fixture
async def grant(planner, coder):
    return await planner.negotiate(coder.name, needing(planner))


def code(guard, token, **call):
    with pytest.raises(capneg.Denied) as refusal:
        guard.check(token, **({"tool": "read_file"} | call))
    return refusal.value.code


def part(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def opened(token):
    return jwt.get_unverified_header(token), jwt.decode(token, options={"verify_signature": False})


async def test_a_call_passes_only_if_all_that_it_uses_was_agreed(planner, coder, guard):
    asked = {"skills": "sql", "features": "streaming", "scope": {"read": "/p/**", "write": "/p/a"}}
    await coder.advertise(offering(coder, "bash", limits={"bytes": 10}, **asked))
    request = {"agent": planner.name, "require": asked | {"tools": "bash:git"}, "forbid": "/p/.env"}
    grant = await planner.negotiate(coder.name, request)
    whole = {"tool": "bash:git", "skill": "sql", "feature": "streaming", "read": "/p/x/../b"}
    whole |= {"write": "/p/a", "limits": {"bytes": 10, "unbounded": 1e9}}
    clearance = guard.check(grant.token, caller=planner.name, **whole)
    assert (clearance.grant_id, clearance.holder) == (grant.id, planner.name)
    assert clearance.agreed == grant.decision.agreed
    beyond = [{"tool": "bash"}, {"skill": "go"}, {"feature": "x"}, {"write": "/p/b"}]
    for more in [*beyond, {"read": "/p/../etc"}, {"read": "/p/.ENV"}]:
        assert verdict(guard, grant, **(whole | more)) == "not_granted"
    assert verdict(guard, grant, limits={"bytes": 11}) == "over_limit"
    for nonsense in [{}, {"limits": {}}, {"limits": [10]}]:
        with pytest.raises(capneg.InvalidInput):
            guard.check(grant.token, caller=planner.name, **nonsense)


async def test_a_name_or_path_that_is_not_text_is_a_recorded_denial(stack, planner, coder, guard):
    everything = {"scope": {"read": "/**", "write": "/**"}}
    await coder.advertise(offering(coder, "read_file", **everything))
    grant = await planner.negotiate(coder.name, {"agent": planner.name, "want": everything})
    expected = []
    for kind in ("tool", "skill", "feature", "read", "write"):
        for value in (123, 0, False, b"/a", ["/a"], [], {"path": "/a"}):
            assert verdict(guard, grant, **{kind: value}) == "not_granted"
            expected.append((grant.id, (f"{kind}:<{type(value).__name__}>",), "not_granted"))
    await guard.close()
    recorded = await stack.calls(coder.name)
    assert [(call.grant_id, call.items, call.denied) for call in recorded] == expected
    assert verdict(await coder.guard(), grant, read=PurePosixPath("/a")) == "allowed"


AMOUNTS = [
    (0, "0", None),
    (0.3, "0.3", None),
    (Decimal("0.30"), "0.30", None),
    (Fraction(3, 10), "0.3", None),
    (1, "1", "over_limit"),
    (Decimal("0.30000000000000000001"), "0.30000000000000000001", "over_limit"),
    (-5, "-5", "bad_amount"),
    (float("nan"), "nan", "bad_amount"),
    (float("inf"), "inf", "bad_amount"),
    (Decimal("-1e-999"), "-1E-999", "bad_amount"),
    (Decimal("NaN"), "NaN", "bad_amount"),
    (Decimal("Infinity"), "Infinity", "bad_amount"),
    (Decimal("sNaN"), "<Decimal>", "bad_amount"),
    (10**5000, "<int>", "bad_amount"),
    ("0.1", "'0.1'", "bad_amount"),
    (False, "<bool>", "bad_amount"),
    (None, "<NoneType>", "bad_amount"),
    ([0], "<list>", "bad_amount"),
]


async def test_any_amount_gets_a_verdict_and_a_record(stack, planner, coder, guard):
    await coder.advertise(offering(coder, "read_file", limits={"usd": 0.3}))
    grant = await planner.negotiate(coder.name, needing(planner))
    expected = []
    for amount, shown, denied in AMOUNTS:
        unbounded = None if denied == "over_limit" else denied
        for key, outcome in {"usd": denied, "eur": unbounded}.items():
            assert verdict(guard, grant, limits={key: amount}) == (outcome or "allowed"), shown
            expected.append((grant.id, (f"limit:{key}:{shown}",), outcome))
    await guard.close()
    recorded = await stack.calls(coder.name)
    assert [(call.grant_id, call.items, call.denied) for call in recorded] == expected


async def test_a_token_is_no_use_in_the_wrong_hands_or_at_another_provider(join, guard, grant):
    thief = await join("planner")
    assert code(guard, grant.token) == "no_holder"
    assert code(guard, grant.token, caller=thief.name) == "wrong_holder"
    thiefs, own = thief.proof(grant.token, **GET), grant.proof(**GET)
    assert code(guard, grant.token, proof=thiefs, **GET) == "wrong_holder"
    assert code(guard, grant.token, caller=thief.name, proof=own, **GET) == "wrong_holder"
    assert code(await thief.guard(), grant.token, caller=grant.holder) == "wrong_provider"


async def test_a_forged_or_reshaped_token_is_denied(stack, guard, grant):
    """A trap of parsing: the ban on unknown fields does not reach nested types. capneg states it on
    each."""
    header, claims = opened(grant.token)
    _, body, signature = grant.token.split(".")
    broker = PrivateKey(json.loads((stack.folder / "state.json").read_text())["signing_key"])
    as_hmac = f"{part(header | {'alg': 'HS256'})}.{body}"
    secret = base64.urlsafe_b64decode(broker.public.text + "=")
    wider = claims | {"agreed": claims["agreed"] | {"tools": ["bash", "read_file"]}}
    tokens = {
        f"{part(header | {'alg': 'none'})}.{body}.": "bad_token",
        f"{as_hmac}.{part(hmac.digest(secret, as_hmac.encode(), hashlib.sha256))}": "bad_token",
        f"{part(header)}.{part(wider)}.{signature}": "bad_signature",
        PrivateKey.generate().jws(header, claims): "bad_signature",
        broker.jws(header | {"typ": "JWT"}, claims): "bad_token",
        broker.jws(header | {"crit": ["x"]}, claims): "bad_token",
        broker.jws(header, claims | {"ver": 2}): "unsupported_version",
        broker.jws(header, claims | {"only_on": "monday"}): "unsupported_version",
        broker.jws(header, wider | {"agreed": wider["agreed"] | {"x": 1}}): "unsupported_version",
        broker.jws(header, claims | {"iss": "another"}): "wrong_provider",
        broker.jws(header, claims | {"exp": int(time.time())}): "expired",
        broker.jws(header, claims | {"iat": claims["iat"] - 90 * 86400}): "expired",
        **dict.fromkeys([None, b"a.b.c", "", "a.b.c", "é..", grant.token + "."], "bad_token"),
        grant.token + "=": "bad_signature",
    }
    assert verdict(guard, grant) == "allowed"
    assert {token: code(guard, token, caller=grant.holder) for token in tokens} == tokens


async def test_a_proof_counts_once_for_its_own_request(planner, coder, guard, grant):
    request = {"method": "post", "url": f"{URL}?page=2"}
    proof = grant.proof("POST", URL)
    assert guard.check(grant.token, proof=proof, tool="read_file", **request).holder == planner.name
    other = await planner.negotiate(coder.name, needing(planner))
    with mock.patch("capneg._client.negotiation.time", time=lambda: time.time() - 31):
        stale = grant.proof("POST", URL)
    elsewhere = [grant.proof("GET", URL), grant.proof("POST", URL + "2"), other.proof("POST", URL)]
    for bad in [proof, stale, *elsewhere, grant.token, "", 7]:
        assert code(guard, grant.token, proof=bad, **request) == "bad_proof"


async def test_a_used_proof_counts_at_no_other_guard_of_the_agent(coder, guard, grant):
    call, beside = {"proof": grant.proof(**GET), "tool": "read_file", **GET}, await coder.guard()
    assert verdict(guard, grant, **call) == "allowed"
    await guard.close()
    for other in (beside, await coder.guard()):
        assert verdict(other, grant, **call) == "bad_proof"


async def test_a_used_proof_counts_on_no_later_connection(stack, coder, grant):
    call, verdicts = {"proof": grant.proof(**GET), "tool": "read_file", **GET}, []
    for _ in range(2):
        async with stack.connect(coder.name) as provider:
            verdicts.append(verdict(await provider.guard(), grant, **call))
    assert verdicts == ["allowed", "bad_proof"]


@pytest.mark.parametrize("skew", [-25, 25])
async def test_a_new_guard_takes_a_proof_from_a_skewed_clock(guard, grant, skew):
    with mock.patch("capneg._client.negotiation.time", time=lambda: time.time() + skew):
        proof = grant.proof(**GET)
    assert verdict(guard, grant, proof=proof, tool="read_file", **GET) == "allowed"


@pytest.mark.parametrize(
    ("given", "missing"), [({}, "method"), ({"url": URL}, "method"), ({"method": "GET"}, "url")]
)
async def test_a_proof_is_never_checked_without_its_request(guard, grant, given, missing):
    proof = grant.proof(**GET)
    for caller in (None, grant.holder):
        with pytest.raises(capneg.InvalidInput) as error:
            guard.check(grant.token, caller=caller, proof=proof, tool="read_file", **given)
        assert error.value.field == missing
    assert verdict(guard, grant, proof=proof, tool="read_file", **GET) == "allowed"


async def test_a_proof_takes_its_request_as_text(planner, guard, grant):
    proof = grant.proof("GET", URL)
    for attempt in (
        lambda: grant.proof(None, URL),
        lambda: planner.proof(None, "GET", URL),
        lambda: guard.check(grant.token, proof=proof, method="GET", url=5, tool="read_file"),
    ):
        with pytest.raises(capneg.InvalidInput):
            attempt()


async def test_a_grant_ends_by_the_brokers_clock_if_the_guards_is_behind(planner, coder, guard):
    grant = await planner.negotiate(coder.name, needing(planner) | {"ttl": 1})
    behind = mock.Mock(time=lambda: grant.expires_at - 5, monotonic=time.monotonic)
    with mock.patch("capneg._client.revocations.time", behind):
        await denial(guard, grant, "expired")


async def test_a_large_agreement_is_loaded_ahead_or_after_a_denial(planner, coder, guard):
    tools = [f"a_tool_with_a_long_name_{n}" for n in range(300)]
    await coder.advertise(offering(coder, *tools))
    grant = await planner.negotiate(coder.name, needing(planner, *tools))
    assert verdict(guard, grant, tool=tools[0]) == "not_loaded"
    await denial(guard, grant, "allowed", tool=tools[0])
    prepared = await coder.guard()
    await prepared.load(grant.token)
    assert [verdict(prepared, grant, tool=t) for t in (tools[-1], "x")] == [
        "allowed",
        "not_granted",
    ]


async def test_closing_reports_the_loss_of_a_batch_that_the_broker_refuses(stack, guard, coder):
    verifier_of(guard).record("not a grant's id", None, [], "bad_token")
    await guard.close()
    async with stack.store() as store:
        lost = [report.lost async for report in read_reports(store) if report.agent == coder.name]
    assert (lost, guard.lost_calls, verifier_of(guard).calls.waiting) == ([1], 1, 0)


async def test_calls_reach_the_audit_and_those_dropped_are_counted(stack, guard, grant, coder):
    with mock.patch.object(call_log, "_MAX_WAITING", 2):
        for tool in ["read_file", "ba\x1bsh\ud800", "read_file", "read_file"]:
            verdict(guard, grant, tool=tool)
    assert guard.lost_calls == 2

    async def reported():
        async with stack.store() as store:
            return [report async for report in read_reports(store) if report.agent == coder.name]

    (report,) = await until(reported)
    assert report.lost == 2
    assert [(call.grant_id, call.caller, call.items, call.denied) for call in report.calls] == [
        (grant.id, grant.holder, ("tool:read_file",), None),
        (grant.id, grant.holder, ("tool:ba\x1bsh?",), "not_granted"),
    ]
    verdict(guard, grant)
    await coder.close()
    assert (len(await reported()), verdict(guard, grant)) == (2, "closed")
    # As the exit does, which would come only after the stack has stopped.
    await asyncio.to_thread(shutdown.send_backlogs)
    assert [call.denied for call in (await reported())[-1].calls] == ["closed"]
    shown = stack.command("audit", "calls").stdout
    assert f"{coder.name}  {grant.holder}  denied (not_granted)  tool:ba\\x1bsh?" in shown
    assert f"{coder.name}  lost 2 calls" in shown
