"""Trust entries, the verifier of tokens, and the join route."""

import asyncio
import contextlib
import hmac
import json
import time

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives import serialization

from capneg import Denied, InvalidInput, Unavailable
from capneg_ops.admin import trust
from capneg_ops.admin.issuer_keys import KeySource
from capneg_ops.controller import tokens
from capneg_schemas.signing import to_base64
from tests.support.commands import command
from tests.support.issuer import SUBJECT, Issuer, join_request, post_join, running_issuer


@contextlib.asynccontextmanager
async def verifier_of(stack):
    async with stack.store() as store, contextlib.aclosing(tokens.TokenVerifier(store)) as verifier:
        yield verifier


async def verdict(verifier, token, **options):
    try:
        return (await verifier.verify(token, **options)).trust.name
    except (Denied, Unavailable) as error:
        return error.code


def with_algorithm(token, algorithm, sign):
    header, claims, signature = token.split(".")
    header = json.dumps(jwt.get_unverified_header(token) | {"alg": algorithm})
    signed = f"{to_base64(header.encode())}.{claims}"
    return f"{signed}.{to_base64(sign(signed.encode())) if sign else signature}"


def test_only_a_valid_token_joins_and_a_refusal_names_its_cause(stack, issuer):
    name, good = issuer.trusted_by(stack), issuer.token(7200)
    public = issuer.key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    forger = Issuer(issuer.url)
    own_keys = {"jku": f"{issuer.url}/forged", "jwk": forger.jwks["keys"][0], "kid": issuer.kid}
    refused = [
        ("token_expired", issuer.token(-1)),
        ("token_expired", issuer.token(-600)),
        ("token_not_yet_valid", issuer.token(nbf=int(time.time()) + 300)),
        ("wrong_audience", issuer.token(aud="capneg-other")),
        ("untrusted_subject", issuer.token(sub="system:serviceaccount:team-b:planner")),
        ("untrusted_issuer", issuer.token(iss=f"{issuer.url}/other")),
        ("bad_algorithm", with_algorithm(good, "none", lambda _: b"")),
        (
            "bad_algorithm",
            with_algorithm(good, "HS256", lambda d: hmac.digest(public, d, "sha256")),
        ),
        ("bad_signature", with_algorithm(good, "RS256", None)),
        ("bad_signature", forger.token(headers=own_keys)),
        *(("bad_token", issuer.token(**{claim: None})) for claim in ("exp", "aud", "sub")),
        *(("bad_token", issuer.token(exp=odd)) for odd in ("soon", [1], float("inf"))),
        ("bad_token", issuer.token(sub=f"{SUBJECT}\nforged line")),
        ("bad_token", "not a token"),
    ]
    for code, token in refused:
        answer = post_join(stack, token)
        assert (answer.status_code, answer.json()["error"]["code"]) == (403, code)
        assert name not in answer.text
        assert SUBJECT not in answer.text
        assert f"({code})" in stack.log.read_text()
        assert token.split(".")[-2:][0] not in stack.log.read_text()
    assert not any("forged" in path for path in issuer.requests)

    joined = post_join(stack, good).json()
    assert (joined["name"], joined["private_key"], joined["bus"]["seed"]) == (name, None, "")
    assert 3500 < joined["expires_at"] - time.time() <= 3600
    assert post_join(stack, issuer.token(60)).json()["expires_at"] <= time.time() + 60


def test_the_route_wants_a_small_body_that_proves_both_keys(stack, issuer):
    issuer.trusted_by(stack)
    ours, theirs = join_request(issuer.token()), join_request(issuer.token())
    for changes, status in [
        ({key: theirs[key] for key in ("public_key", "key_proof")}, 403),
        ({key: theirs[key] for key in ("nats_user", "nats_proof")}, 403),
        ({"token": issuer.token(601)}, 403),
        ({"nats_user": "U" * 56}, 400),
        ({"public_key": "é"}, 400),
        ({"key_proof": 1}, 400),
        ({"token": "x" * 70_000}, 413),
    ]:
        assert post_join(stack, ours | changes).status_code == status, changes
    assert post_join(stack, ours).json()["instance"] == post_join(stack, ours).json()["instance"]
    with httpx.Client(base_url=stack.info["join_url"], trust_env=False) as client:
        statuses = [client.get(path).status_code for path in ("/healthz", "/readyz", "/other")]
    assert statuses == [200, 200, 404]


@pytest.mark.parametrize("algorithm", ["RS256", "PS384", "EdDSA"])
async def test_each_kind_of_key_verifies_also_for_another_audience(stack, algorithm):
    with running_issuer(algorithm) as issuer:
        name, gateway = issuer.trusted_by(stack, "--jwks", issuer.jwks_url), "https://a.test/mcp"
        async with verifier_of(stack) as verifier:
            assert await verdict(verifier, issuer.token(aud="capneg")) == name
            assert await verdict(verifier, issuer.token(aud=gateway), gateway=gateway) == name
            assert await verdict(verifier, issuer.token(), gateway=gateway) == "wrong_audience"


async def test_only_a_jwt_svid_may_leave_out_its_issuer(stack):
    for use, subject in (("jwt-svid", "spiffe://a.example/x"), ("sig", "spiffe://b.example/x")):
        with running_issuer(use=use) as issuer:
            name = issuer.trusted_by(stack, subject=subject)
            async with verifier_of(stack) as verifier:
                assert await verdict(verifier, issuer.token(sub=subject)) == name
                found = await verdict(verifier, issuer.token(sub=subject, iss=None))
            assert found == (name if use == "jwt-svid" else "bad_signature")


async def test_a_jwt_svid_verifies_with_a_bundle_that_states_no_use(stack):
    with running_issuer(use=None) as issuer:
        flags = "--issuer", "spiffe://c.example", "--jwks", issuer.jwks_url
        name = issuer.trusted_by(stack, *flags, subject="spiffe://c.example/ns/a/*")
        async with verifier_of(stack) as verifier:
            token = issuer.token(sub="spiffe://c.example/ns/a/sa/b", iss=None)
            assert await verdict(verifier, token) == name


async def test_a_new_key_is_followed_though_another_entry_has_it(stack, issuer):
    name = issuer.trusted_by(stack)
    async with verifier_of(stack) as verifier:
        assert await verdict(verifier, issuer.token()) == name
        issuer.rotate()
        issuer.trusted_by(stack, "--jwks", issuer.jwks_url, subject="other")
        assert await verdict(verifier, issuer.token()) == name


async def test_an_issuer_that_has_just_failed_holds_nobody_up(stack, issuer):
    name = issuer.trusted_by(stack)
    async with verifier_of(stack) as verifier:
        assert await verdict(verifier, issuer.token()) == name
        (keys,) = verifier._keys.values()
        keys._fetched_at -= 70
        issuer.is_down = True
        assert await verdict(verifier, issuer.token()) == name
        keys._fetch = asyncio.Event().wait
        assert await asyncio.wait_for(verdict(verifier, issuer.token()), 30) == name


async def test_keys_rotate_outlast_an_outage_and_are_withdrawn(stack, issuer, monkeypatch):
    name, old = issuer.trusted_by(stack, "--jwks", issuer.jwks_url), issuer.token()
    async with verifier_of(stack) as verifier:
        assert await verdict(verifier, old) == name
        issuer.rotate()
        issuer.requests.clear()
        forged = [verdict(verifier, Issuer(issuer.url).token()) for _ in range(50)]
        verdicts = await asyncio.gather(*forged, verdict(verifier, issuer.token()))
        assert verdicts == ["bad_signature"] * 50 + [name]
        assert len(issuer.requests) <= 2

        monkeypatch.setattr(tokens, "_FRESH_SECONDS", 0)
        issuer.is_down = True
        assert await verdict(verifier, old) == name
    async with verifier_of(stack) as verifier:
        assert await verdict(verifier, old) == "issuer_unavailable"
        issuer.is_down = False
        assert await verdict(verifier, old) == name
        issuer.rotate(withdraw=True)
        issuer.delay = 1.2
        assert await verdict(verifier, old) == "bad_signature"


def test_a_file_of_keys_is_copied_or_followed(stack, issuer, tmp_path):
    def status_after_rotation():
        issuer.rotate(withdraw=True)
        path.write_text(json.dumps(issuer.jwks))
        return post_join(stack, issuer.token()).status_code

    (path := tmp_path / "the keys.json").write_text(json.dumps(issuer.jwks))
    name, old = issuer.trusted_by(stack, "--jwks", path), issuer.token()
    assert post_join(stack, old).status_code == 200
    assert status_after_rotation() == 403
    stack.command("trust", "update", name, "--jwks", path, "--lifetime", "5m")
    assert post_join(stack, issuer.token()).json()["expires_at"] <= time.time() + 300
    assert post_join(stack, old).status_code == 403
    stack.command("trust", "update", name, "--jwks", path.as_uri())
    assert [status_after_rotation(), status_after_rotation()] == [200, 200]
    assert not issuer.requests


def test_an_entry_that_is_too_broad_ambiguous_or_unsafe_is_refused(stack, issuer, tmp_path):
    name = issuer.trusted_by(stack, "--label", "team=a")
    (shared := tmp_path / "shared.json").write_text('{"keys": [{"kty": "oct", "k": "AAAA"}]}')
    everybody = "*", "*:*", "system:serviceaccount:*", "repo:*", "spiffe://*", "*:refs/heads/main"
    for flags, cause in [
        *((["--subject", pattern], "admits everybody") for pattern in everybody),
        (["--subject", "system:serviceaccount:team-a:*-2"], f"both this entry and {name}"),
        (["--subject", SUBJECT], f"both this entry and {name}"),
        (["--jwks", "http://issuer.example/keys"], "must be https"),
        (["--jwks", shared], "a private or a shared key"),
        (["--lifetime", "2h"], "from 10s to 1h"),
        (["--audience", ""], "--audience"),
        (["--agent", name, "--label", "team=b"], "other labels"),
    ]:
        usual = "--issuer", issuer.url, "--audience", "capneg", "--subject", "x", "--agent", "x"
        assert cause in stack.command("trust", "add", "bad", *usual, *flags, code=2).stderr
    listed = json.loads(stack.command("trust", "list", "--json").stdout)
    assert [each["name"] for each in listed if each["issuer"] == issuer.url] == [name]
    assert name in stack.command("trust", "list").stdout


GITHUB, OWN = "https://token.actions.githubusercontent.com", "https://issuer.example"


@pytest.mark.parametrize(
    ("issuers", "honest", "too_broad"),
    [
        (
            (GITHUB, OWN),
            "repo:acme/* repo:acme/app-*:environment:production repository_owner:acme:*",
            (
                "repo:*:environment:production repo:*:ref:refs/tags/* repo:*/deploy:* repo:acme* "
                "repo:a*e/app:* *:environment:production r*:ref:refs/heads/master *repo:a/* repo*"
            ),
        ),
        ((GITHUB,), "repository_id:7", "*/deploy:* *acme/* repository_owner:acme* environment:a"),
        (
            ("https://gitlab.com", OWN),
            "project_path:acme/*",
            "project_path:*/app:* *:ref_type:tag:*",
        ),
        (("https://app.terraform.io",), "organization:acme:*", "organization:*:run_phase:apply"),
        (("https://accounts.google.com",), "1234567890", "1*"),
        (
            (OWN,),
            (
                "system:serviceaccount:team-a:planner* system:serviceaccount:team-a:* worker-* "
                "system:serviceaccount:team-*:planner spiffe://example.org/ns/a/* *@example.org "
                "*-worker staff:* *:worker repo s"
            ),
            (
                "system:serviceaccount:*:default *:serviceaccount:*:a system:* *:default "
                "spiffe://*/ns/a spiffe://example.org* spiffe:* *://* */ns/*/sa/* "
                "system:*:planner system:serviceaccount*:planner spiffe:*/planner repo*/deploy:*"
            ),
        ),
    ],
)
def test_a_pattern_must_name_its_tenant(issuers, honest, too_broad):
    def check(issuer, subject):
        names = {"name": "a", "agent": "a", "audience": "a"}
        trust._check(trust.Trust(issuer=issuer, subject=subject, keys=KeySource(), **names), [])

    for issuer in issuers:
        for pattern in honest.split():
            check(issuer, pattern)
        for pattern in too_broad.split():
            with pytest.raises(InvalidInput, match="admits everybody"):
                check(issuer, pattern)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (KeySource(ca="new"), KeySource(None, "https://a/keys", "new", "/token")),
        (KeySource(bearer_file="/new"), KeySource(None, "https://a/keys", "old", "/new")),
        (KeySource(url="https://a/new"), KeySource(None, "https://a/new", "old", "/token")),
        (KeySource(url="https://b/keys"), KeySource(url="https://b/keys")),
        (KeySource(url="file:///keys"), KeySource(url="file:///keys")),
        (KeySource(jwks="{}"), KeySource(jwks="{}")),
    ],
)
def test_an_update_keeps_what_is_not_given_for_the_same_server(given, expected):
    held = KeySource(None, "https://a/keys", "old", "/token")
    entry = trust.Trust(name="a", issuer=OWN, audience="a", subject="a", agent="a", keys=held)
    assert trust._updated(entry, given) == expected


def test_a_token_for_two_entries_is_refused(stack, issuer):
    issuer.trusted_by(stack)
    issuer.trusted_by(stack, "--audience", "second")
    answer = post_join(stack, issuer.token(aud=["capneg", "second"]))
    assert answer.json()["error"]["code"] == "ambiguous_token"


def test_an_admin_changes_trust_and_a_viewer_only_lists_it(stack, issuer, tmp_path):
    def run(role, *words, code=0):
        creds = stack.folder / "operators" / f"trust-{role}.creds"
        return command("trust", *words, "--creds", creds, code=code)

    for role in ("viewer", "admin"):
        stack.command("operator", "add", f"trust-{role}", "--role", role)
    claims = "--issuer", issuer.url, "--audience", "capneg", "--subject", SUBJECT
    adding = "add", "by-role", *claims, "--agent", "by-role"
    assert "admin" in run("viewer", *adding, code=1).stderr
    assert "only root" in run("admin", *adding, "--jwks-token-file", tmp_path, code=1).stderr
    run("admin", *adding)
    run("admin", "update", "by-role", "--lifetime", "1m")
    assert "by-role" in run("viewer", "list").stdout
    assert post_join(stack, issuer.token()).json()["name"] == "by-role"
    stack.command("trust", "update", "by-role", "--jwks-token-file", tmp_path / "token")
    assert (
        "only root" in run("admin", "update", "by-role", "--jwks", issuer.jwks_url, code=1).stderr
    )
    run("admin", "remove", "by-role")
    assert post_join(stack, issuer.token()).status_code == 403


async def test_a_leading_wildcard_admits_no_platforms_tenant(stack, issuer):
    name = issuer.trusted_by(stack, subject="*planner")
    async with verifier_of(stack) as verifier:
        assert await verdict(verifier, issuer.token(sub="staff:planner")) == name
        for subject in (SUBJECT, "repo:a/planner", "project_path:a/planner", "spiffe://a/planner"):
            assert await verdict(verifier, issuer.token(sub=subject)) == "untrusted_subject"
