"""A guard denies every damaged token and proof, and raises nothing else for any of them."""

import base64
import json
import random
from collections import Counter

import pytest

import capneg
from capneg_schemas.signing import PrivateKey
from tests.support.damage import ODD_VALUES, altered, damaged
from tests.support.documents import offering
from tests.support.sweep import seeds
from tests.support.wire import decode

REQUEST = {"method": "POST", "url": "https://coder.test/mcp"}
CALL = {"tool": "read_file", "read": "/p/a"}
GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493


@pytest.fixture
async def grant(planner, coder):
    scope = {"read": "/p/**"}
    await coder.advertise(offering(coder, "read_file", scope=scope, limits={"bytes": 10}))
    asked = {"require": {"tools": "read_file", "scope": scope}, "forbid": "/p/.env"}
    return await planner.negotiate(coder.name, {"agent": planner.name} | asked)


@pytest.fixture
async def check(coder):
    guard = await coder.guard(max_silence=3600)

    def verdict(token, **arguments):
        try:
            guard.check(token, **(CALL | arguments))
        except (capneg.Denied, capneg.InvalidInput) as refusal:
            return refusal.code
        return "allowed"

    return verdict


def part(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def opened(jws):
    return [json.loads(decode(each)) for each in jws.split(".")[:2]]


def signed(key, header, claims):
    text = ".".join(part(json.dumps(each).encode()) for each in (header, claims))
    return f"{text}.{part(key.sign(text.encode()))}"


def tampered(jws, chance):
    """In its text, or in what one of its parts stands for."""
    parts, which = jws.split("."), chance.randrange(6)
    if which > 2:
        return damaged(jws.encode(), chance).decode("latin-1")
    parts[which] = part(damaged(decode(parts[which]), chance))
    return ".".join(parts)


def with_twin_signature(jws):
    """The same signature by the curve's arithmetic, in other bytes."""
    text, _, signature = jws.rpartition(".")
    point, scalar = decode(signature)[:32], int.from_bytes(decode(signature)[32:], "little")
    return f"{text}.{part(point + (scalar + GROUP_ORDER).to_bytes(32, 'little'))}"


async def test_no_damaged_token_is_accepted(grant, check):
    assert check(grant.token, caller=grant.holder) == "allowed"
    tokens = [tampered(grant.token, random.Random(n)) for n in range(seeds(1000, full=50_000))]
    tokens += [with_twin_signature(grant.token), *ODD_VALUES, part(b"[" * 3000) + ".."]
    verdicts = {check(token, caller=grant.holder) for token in tokens}
    assert verdicts == {"bad_token", "bad_signature"}


async def test_no_damaged_proof_is_accepted_or_uses_up_the_sound_one(grant, check):
    verdicts = set()
    for seed in range(seeds(20, full=1000)):
        chance, proof = random.Random(seed), grant.proof(**REQUEST)
        for bad in [with_twin_signature(proof), *(tampered(proof, chance) for _ in range(40))]:
            verdicts.add(check(grant.token, proof=bad, **REQUEST))
        assert check(grant.token, proof=proof, **REQUEST) == "allowed"
    assert verdicts == {"bad_proof", "wrong_holder"}


async def test_a_holders_odd_proof_counts_only_if_it_is_for_this_request(stack, grant, check):
    key = PrivateKey(json.loads(stack.creds(grant.holder).read_text())["private_key"])

    def binding(header, claims):
        bound = [claims[name] for name in ("ath", "htm", "htu", "iat")]
        return header["alg"], header["typ"], header["jwk"]["x"], bound

    verdicts = Counter()
    for seed in range(seeds(600, full=20_000)):
        sound = dict(zip("hc", opened(grant.proof(**REQUEST)), strict=True))
        odd = altered(sound, random.Random(seed))
        proof = signed(key, odd.get("h"), odd.get("c"))
        verdicts[verdict := check(grant.token, proof=proof, **REQUEST)] += 1
        if verdict == "allowed":
            assert binding(*odd.values()) == binding(*sound.values())
            assert check(grant.token, proof=proof, **REQUEST) == "bad_proof"
    assert verdicts.keys() == {"allowed", "bad_proof", "wrong_holder"}


async def test_odd_claims_are_allowed_or_denied_even_under_the_brokers_key(stack, grant, check):
    key = PrivateKey(json.loads((stack.folder / "state.json").read_text())["signing_key"])
    header, claims = opened(grant.token)
    verdicts = Counter()
    for seed in range(seeds(600, full=20_000)):
        odd = altered(claims, random.Random(seed), [*claims, *["agreed"] * 8])
        token = signed(key, header, odd)
        verdicts[verdict := check(token, caller=grant.holder)] += 1
        verdicts[check(token, proof=grant.proof(**REQUEST), **REQUEST)] += 1
        if verdict == "allowed":
            for name in ("ver", "iss", "sub", "aud"):
                assert odd[name] == claims[name]
            assert odd["agreed"]["tools"] == ["read_file"]
    assert verdicts.keys() >= {"allowed", "unsupported_version", "not_granted", "wrong_provider"}


async def test_no_odd_argument_passes_for_what_was_granted(grant, check):
    for value in [*ODD_VALUES, b"/p/a", 10**5000]:
        for name in ("caller", "tool", "skill", "feature", "read", "write"):
            if value is not None:
                assert check(grant.token, **{"caller": grant.holder, name: value}) != "allowed"
        is_within = type(value) in (int, float) and 0 <= value <= 10
        verdict = check(grant.token, caller=grant.holder, limits={"bytes": value})
        assert (verdict == "allowed") == is_within
