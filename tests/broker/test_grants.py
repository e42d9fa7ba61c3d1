import asyncio
import base64
import contextlib
import hashlib
import json

import jwt
import pytest

import capneg
from tests.conftest import POLICY
from tests.support.documents import needing, offering
from tests.support.stack import http_get, read_metrics
from tests.support.sweep import seeds


def verify(token, jwks, audience):
    key = jwt.PyJWKSet.from_dict(jwks)[jwt.get_unverified_header(token)["kid"]]
    return jwt.decode(token, key, algorithms=["EdDSA"], audience=audience)


def published(stack):
    return json.loads(http_get(stack.info["jwks_url"]))


async def test_pyjwt_verifies_a_grant_from_the_published_keys(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner) | {"ttl": "10m"})

    claims = verify(grant.token, published(stack), coder.name)
    assert jwt.get_unverified_header(grant.token)["typ"] == "capneg-grant+jwt"
    assert (claims["ver"], claims["iss"], claims["sub"]) == (1, planner.issuer, planner.name)
    assert (claims["jti"], claims["exp"]) == (grant.id, grant.expires_at)
    assert claims["exp"] - claims["iat"] == 600
    assert claims["agreed"] == grant.decision.to_dict()["agreed"]
    assert claims["agreed"]["tools"] == ["read_file"]
    enrolled = json.loads(stack.creds(planner.name).read_text())
    assert claims["cnf"]["jwk"]["x"] == enrolled["public_key"]
    assert sorted(claims["digests"]) == ["descriptor", "policy", "request"]
    assert all(digest.startswith("sha256:") for digest in claims["digests"].values())


async def test_the_keys_are_the_same_wherever_they_are_published(stack, planner):
    on_disk = json.loads((stack.folder / "jwks.json").read_text())
    assert published(stack) == on_disk == await planner.jwks()


async def test_an_altered_grant_does_not_verify(stack, planner, coder):
    header, claims, signature = (await planner.negotiate(coder.name, needing(planner))).token.split(
        "."
    )
    wider = base64.urlsafe_b64decode(claims + "==").replace(b"read_file", b"bash")
    forged = ".".join([header, base64.urlsafe_b64encode(wider).decode().rstrip("="), signature])
    with pytest.raises(jwt.InvalidSignatureError):
        verify(forged, published(stack), coder.name)


async def test_a_proof_shows_the_key_that_the_grant_names(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    holder = jwt.PyJWK(verify(grant.token, published(stack), coder.name)["cnf"]["jwk"])

    proofs = [grant.proof("post", "https://coder.test/mcp?x=1#y") for _ in range(2)]
    first, second = (jwt.decode(proof, holder, algorithms=["EdDSA"]) for proof in proofs)
    assert jwt.get_unverified_header(proofs[0])["typ"] == "dpop+jwt"
    assert (first["htm"], first["htu"]) == ("POST", "https://coder.test/mcp")
    token_hash = hashlib.sha256(grant.token.encode()).digest()
    assert base64.urlsafe_b64decode(first["ath"] + "=") == token_hash
    assert first["jti"] != second["jti"]


async def test_a_large_agreement_travels_by_digest(stack, planner, coder):
    tools = [f"tool_number_{n:04}" for n in range(2000)]
    await coder.advertise(offering(coder, *tools))
    grant = await planner.negotiate(coder.name, {"agent": planner.name, "want": {"tools": ["*"]}})

    claims = verify(grant.token, published(stack), coder.name)
    agreed = grant.decision.to_dict()["agreed"]
    spelled = json.dumps(agreed, sort_keys=True, separators=(",", ":")).encode()
    assert agreed["tools"] == tools
    assert len(grant.token) <= 4000
    assert "agreed" not in claims
    assert claims["agreed_digest"] == f"sha256:{hashlib.sha256(spelled).hexdigest()}"


@pytest.mark.sampled
async def test_many_agents_negotiate_at_once_through_two_workers(stack):
    count = seeds(200, full=200, few=40)
    providers = await stack.enrol(*["coder"] * (count // 10))
    requesters = await stack.enrol(*["planner"] * count)
    offers = {
        name: {
            "agent": name,
            "tools": [f"t{n}" for n in range(200) if n % 7 != number % 7],
            "scope": {"write": [f"/{name}/**"], "forbid": ["/**/.git"]},
        }
        for number, name in enumerate(providers)
    }
    asks = [
        (
            providers[n % len(providers)],
            {"agent": name, "want": {"tools": [f"t{n}"], "scope": {"write": [f"/*/{name}/"]}}},
        )
        for n, name in enumerate(requesters)
    ]
    before = [read_metrics(url) for url in stack.info["metrics_urls"]]
    async with contextlib.AsyncExitStack() as exits:
        agents = {
            name: await exits.enter_async_context(stack.connect(name, timeout=60))
            for name in providers + requesters
        }
        await asyncio.gather(*(agents[name].advertise(offers[name]) for name in providers))
        grants = await asyncio.gather(
            *(agents[request["agent"]].negotiate(provider, request) for provider, request in asks)
        )

    keys = published(stack)
    for (provider, request), grant in zip(asks, grants, strict=True):
        expected = capneg.decide(request, offers[provider], POLICY).to_dict()["agreed"]
        claims = verify(grant.token, keys, provider)
        assert (claims["sub"], claims["agreed"]) == (request["agent"], expected)
        assert grant.decision.allows(write=f"/{provider}/{request['agent']}/a")
    audited = json.loads(stack.command("audit", "list", "--json").stdout)
    recorded = [record["grant_id"] for record in audited if record["requester"] in requesters]
    assert sorted(recorded) == sorted({grant.id for grant in grants})
    shares = [
        (read_metrics(url) - earlier)["capneg_negotiations_total", "partial"]
        for url, earlier in zip(stack.info["metrics_urls"], before, strict=True)
    ]
    assert sum(shares) == count
    assert min(shares) > 0
