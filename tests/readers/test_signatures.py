import copy
import json

import jwt
import pytest
import rfc8785
from a2a.client.card_resolver import parse_agent_card
from a2a.utils.signing import create_agent_card_signer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from google.protobuf.json_format import MessageToDict
from jwt.utils import base64url_encode

import capneg
from tests.readers.builders import card, interface, versions

KEY = ec.generate_private_key(ec.SECP256R1())
EXTENSION = {"uri": "urn:pay", "required": False, "params": {"fee": 1.10, "note": "", "n": 2**60}}
OAUTH = {
    "type": "oauth2",
    "flows": {"password": {"tokenUrl": "https://a.test"}, "implicit": {"scopes": {"r": "Read"}}},
}
SCHEMES = {
    "jwt": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "X-Key"},
    "tls": {"type": "mutualTLS"},
    "sso": OAUTH,
}


def jwk(key=KEY, algorithm="ES256", **more):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | more


def pem(key=KEY):
    form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(*form).decode()


def signed(served, over=None, key=KEY, algorithm="ES256", **header):
    protected = base64url_encode(json.dumps({"alg": algorithm, "kid": "k"} | header).encode())
    message = protected + b"." + base64url_encode(rfc8785.dumps(over or served))
    value = base64url_encode(jwt.get_algorithm_by_name(algorithm).sign(message, key))
    return served | {"signatures": [{"protected": protected.decode(), "signature": value.decode()}]}


def signed_by_the_sdk(served):
    sign = create_agent_card_signer(KEY, {"kid": "k", "alg": "ES256"})
    model = sign(parse_agent_card(copy.deepcopy(served)))
    return copy.deepcopy(served) | {"signatures": MessageToDict(model)["signatures"]}


@pytest.fixture
def refusal(read):
    def message(content, keys=None):
        with pytest.raises(capneg.InvalidInput) as raised:
            read(content, keys=jwk() if keys is None else keys)
        return str(raised.value)

    return message


@pytest.mark.parametrize("escaped", [True, False])
def test_an_accent_verifies_however_it_is_escaped(read, refusal, warned, escaped):
    text = json.dumps(signed(card()), ensure_ascii=escaped)
    assert read(text, keys=jwk())["skills"] == ["read"]
    assert not warned()
    assert "changed after signing" in refusal(text.replace('"read"', '"refund"'))


def test_an_explicit_false_that_the_sdk_left_out(read, refusal):
    served = signed_by_the_sdk(card(capabilities={"streaming": False, "extensions": [EXTENSION]}))
    assert read(served, keys=jwk())["features"] == ["extension:urn:pay"]
    served["capabilities"]["extensions"][0]["required"] = True
    assert "changed after signing" in refusal(served)


def test_the_form_of_the_specification_keeps_required_empty_members(read):
    over = {
        "name": "a",
        "description": "",
        "supportedInterfaces": [interface("1.0", "GRPC")],
        "capabilities": {"streaming": False},
        "skills": [],
    }
    served = over | {"capabilities": {"streaming": False, "extensions": []}}
    assert versions(read(signed(served, over), keys=jwk())) == ["1.0"]


def test_what_the_sdk_leaves_unsigned_is_not_offered(read, warned):
    listed = [interface("1.0", "GRPC")]
    served = signed_by_the_sdk(
        {"name": "a", "supportedInterfaces": listed, "skills": [{"id": "s"}]}
    )
    genuine = read(served, keys=jwk())
    served |= {"url": "https://other.test", "capabilities": {"admin": True}}
    assert read(served, keys=jwk()) == genuine
    assert "only the signed part is used" in warned()


@pytest.mark.parametrize(
    ("when_signed", "when_served", "auth"),
    [
        ([{"jwt": []}], [{"jwt": []}], ["bearer"]),
        ([{"jwt": [], "key": []}], [{"jwt": [], "key": []}], ["apikey+bearer"]),
        ([{"jwt": []}], [{"jwt": []}, {}], ["bearer"]),
        ([{"jwt": []}], [], ["bearer", "apikey", "oauth2"]),
        ([{"sso": ["r"]}], [{"sso": ["r"]}, {"key": []}, {}], ["oauth2"]),
    ],
)
def test_an_unsigned_requirement_never_opens_a_way_in(read, when_signed, when_served, auth):
    served = signed_by_the_sdk(card(securitySchemes=SCHEMES, security=when_signed))
    assert read(served | {"security": when_served}, keys=jwk())["options"]["auth"] == auth


def test_a_demand_that_the_signature_misses_altogether_is_refused(refusal):
    served = signed_by_the_sdk(card(securitySchemes=SCHEMES, security=[{"sso": ["r"], "tls": []}]))
    assert "needs mtls+oauth2, but its signature does not cover" in refusal(served)


def test_every_kind_of_key_and_key_file(read, save):
    others = {"EdDSA": ed25519.Ed25519PrivateKey.generate()}
    others["PS256"] = rsa.generate_private_key(65537, 2048)
    for algorithm, key in (others | {"ES256": KEY}).items():
        served, public = signed(card(), key=key, algorithm=algorithm), jwk(key, algorithm, kid="k")
        jwks = {"keys": [{"kty": "new"}, jwk(kid="other"), public]}
        for keys in (jwks, save(public, "jwk"), [save(jwks, "jwks")], save(pem(key), "key.pem")):
            assert read(served, keys=keys)["agent"] == "cafe"


def test_one_good_signature_among_bad_ones_is_enough(read):
    served = signed(card())
    served["signatures"][:0] = [None, {"protected": "e30", "signature": 5}]
    assert read(served, keys=pem())["agent"] == "cafe"


def test_only_a_given_key_with_its_own_algorithm_counts(refusal):
    stranger = ec.generate_private_key(ec.SECP256R1())
    own_key = signed(card(), key=stranger, jwk=jwk(stranger), jku="https://keys.test")
    assert "another key signed it" in refusal(own_key)
    assert "algorithm 'none'" in refusal(signed(card(), algorithm="none"))
    assert "algorithm 'HS256'" in refusal(signed(card(), None, pem().encode(), "HS256"), pem())
    assert "'crit'" in refusal(signed(card(), crit=["exp"], exp=1))
    assert "has the id 'k'" in refusal(signed(card()), jwk(kid="other"))
    assert "has no signature" in refusal(card())


@pytest.mark.parametrize(
    "keys",
    [jwk(use="enc"), jwk(alg="ES384"), jwk(key_ops=["sign"]), {"kty": "oct", "k": "YQ"}, {}, [], 5],
)
def test_keys_that_cannot_verify_are_an_error(refusal, keys):
    assert refusal(signed(card()), keys).startswith("keys: ")


def test_without_keys_a_signature_is_reported_as_unchecked(read, warned):
    read(signed(card()))
    assert "not verified" in warned()


@pytest.mark.parametrize("other", [{"agent": "a"}, {"tools": [{"name": "a"}]}])
def test_keys_are_not_ignored_for_another_format(refusal, other):
    assert "verify only an A2A card" in refusal(other)
