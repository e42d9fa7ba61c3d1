"""A guard's memory of tokens is bounded, and never stands in for a check that would fail."""

import time
from unittest import mock

import pytest

import capneg
from capneg._client import verification
from capneg_schemas.signing import PrivateKey
from tests.support.documents import decide

BROKER = PrivateKey.generate()
KEYS = {BROKER.public.thumbprint: BROKER.public}
AGREED = decide({"want": {"tools": "a"}}, {"tools": "a"}).to_dict()["agreed"]


def token(number, tool="a", life=600):
    now, header = int(time.time()), {"alg": "EdDSA", "typ": "capneg-grant+jwt"}
    claims = {"ver": 1, "iss": "broker", "sub": "planner", "aud": "coder", "jti": str(number)}
    claims |= {"iat": now, "exp": now + life, "cnf": {"jwk": BROKER.public.jwk, "jkt": ""}}
    claims |= {"digests": dict.fromkeys(["request", "descriptor", "policy"], "")}
    claims |= {"agreed": AGREED | {"tools": [tool]}}
    return BROKER.jws(header | {"kid": BROKER.public.thumbprint}, claims)


@pytest.fixture
def tokens():
    return verification.TokenVerifier("broker", "coder")


def test_only_tokens_with_equal_agreements_share_one(tokens):
    first, second, other = (tokens.verify(token(*each), KEYS) for each in enumerate("aab"))
    assert first.shared is second.shared
    assert (second.id, other.shared.agreed.tools) == ("1", ("b",))


@pytest.mark.parametrize("part", ["limits", "options", "tool_digests"])
def test_a_change_to_a_clearance_reaches_no_token(tokens, part):
    first, second = (tokens.verify(token(number), KEYS) for number in range(2))
    one, other = (capneg.Clearance(g.id, g.holder, 0, g.shared.agreed) for g in (first, second))
    getattr(one.agreed, part)["planted"] = 1
    for agreed in (first.shared.agreed, one.agreed, other.agreed):
        assert "planted" not in getattr(agreed, part)


def test_a_known_token_is_verified_again_when_the_keys_change(tokens):
    text = token(0)
    assert tokens.verify(text, KEYS) is tokens.verify(text, KEYS)
    with pytest.raises(capneg.Denied, match="not signed by the broker"):
        tokens.verify(text, {})
    assert tokens.verify(text, dict(KEYS)).id == "0"
    assert len(tokens._cache) == 1


def test_the_oldest_tokens_are_forgotten_with_their_agreements(tokens):
    def remembered():
        return sorted(each.id for each in tokens._cache.values()), len(tokens._agreements)

    tokens.verify(token(0, "expired", life=0), KEYS)
    tokens.verify(token(1), KEYS)
    assert remembered() == (["1"], 1)
    with mock.patch.object(verification, "_MAX_TOKENS", 3 * (1 + verification._AGREEMENT_WEIGHT)):
        for number in range(2, 10):
            tokens.verify(token(number, f"tool_{number}"), KEYS)
    assert remembered() == (["7", "8", "9"], 3)
