"""`serve` in front of stock clients, which bring a trusted issuer's Bearer token."""

import asyncio
import contextlib
import itertools
import json
import logging
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import httpx2
import jwt
import pytest
from mcp import Client
from mcp.client.oauth import ClientCredentialsAuth
from mcp.client.streamable_http import streamable_http_client

from capneg import Denied, InvalidInput, Unavailable
from capneg._client import InstanceKeys, Sponsor
from capneg._gateway.mcp import bearers
from capneg._nats import Bus
from capneg._readers import read_credentials
from capneg_ops.admin.control import Control
from capneg_ops.controller import gateways
from capneg_ops.controller.tokens import TokenVerifier
from capneg_schemas.credentials import ControllerCredentials
from capneg_workers import read_instances
from tests.gateway.callers import HELLO, Caller, asking, mirrored, request
from tests.gateway.fronts import denial, served
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import taking, tool
from tests.support.issuer import SUBJECT, post_join, running_issuer
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.environment

WELL_KNOWN = "/.well-known/oauth-protected-resource"
_serial = itertools.count()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Its own, as a trusted issuer changes the answers of every gateway."""
    with running_stack(tmp_path_factory.mktemp("bearers")) as running:
        yield running


class Gateway:
    def __init__(self, stack, issuer, http, name, url):
        self.stack, self.issuer, self.http, self.name, self.url = stack, issuer, http, name, url

    async def run(self, *words, **options):
        return await asyncio.to_thread(self.stack.command, *words, **options)

    async def trust(self, *flags, audience="capneg"):
        self.agent = f"assistant-{next(_serial)}"
        entry = "--issuer", self.issuer.url, "--audience", audience, "--subject", f"{SUBJECT}*"
        await self.run("trust", "add", self.agent, *entry, "--agent", self.agent, *flags)

    def token(self, seconds=600, **claims):
        usual = {"aud": self.url, "iat": int(time.time()), "jti": str(next(_serial))}
        return self.issuer.token(seconds, **usual | claims)

    def post(self, token, body=None, session=None):
        body = body or request("initialize", **HELLO)
        headers = {"authorization": token and f"Bearer {token}", "mcp-session-id": session}
        sent = {name: value for name, value in headers.items() if value} | mirrored(body)
        return self.http.post(self.url, json=body, headers=sent)

    async def outcome(self, *asked):
        response = await self.post(*asked)
        return response.status_code, denial(response.json())

    async def becomes(self, expected, *asked):
        async def is_so():
            return await self.outcome(*asked) == expected

        await until(is_so)

    async def session(self, token):
        response = await self.post(token)
        assert response.status_code == 200, response.text
        return response.headers["mcp-session-id"]

    async def grants(self):
        return [each for each in await self.stack.records(self.agent) if each.expires_at]


@pytest.fixture
def site(script):
    with http_mcp(script) as running:
        yield running


@pytest.fixture
def serving(stack, script):
    with running_issuer() as issuer:

        @contextlib.asynccontextmanager
        async def serve(*flags, server=("--", *script.command), **options):
            async with (
                httpx.AsyncClient(trust_env=False, timeout=30) as http,
                served(stack, "--no-files", *flags, *server, **options) as found,
            ):
                yield Gateway(stack, issuer, http, *found)

        yield serve


@pytest.fixture
async def gateway(serving, site):
    async with serving(server=("--upstream", site.url)) as running:
        await running.trust()
        yield running


def call(name="read", **arguments):
    return request("tools/call", name=name, arguments=arguments)


OK = 200, None


async def test_nothing_changes_until_an_issuer_is_trusted(stack, serving):
    async with serving() as gateway:
        for entry in json.loads((await gateway.run("trust", "list", "--json")).stdout):
            await gateway.run("trust", "remove", entry["name"])
        metadata = gateway.url.replace("/mcp", f"{WELL_KNOWN}/mcp")
        for token in (None, "junk", gateway.token()):
            response = await gateway.post(token)
            assert (response.status_code, denial(response.json())) == (401, "no_grant")
            assert response.headers["www-authenticate"] == 'DPoP algs="EdDSA"'
        assert (await gateway.http.get(metadata)).status_code == 404

        await gateway.trust()
        challenge = (await gateway.post(None)).headers["www-authenticate"]
        assert challenge == f'Bearer resource_metadata="{metadata}", DPoP algs="EdDSA"'
        found = (await gateway.http.get(metadata)).json()
        assert found["resource"] == gateway.url
        assert found["authorization_servers"] == [gateway.issuer.url]
        assert await gateway.outcome(gateway.token()) == OK
        async with stack.connect(*await stack.enrol("planner")) as planner:
            holder = Caller(gateway.http, await planner.negotiate(gateway.name, asking(planner)))
            assert denial(await holder.ask("initialize", **HELLO)) is None


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_official_client_gets_a_token_and_calls(serving, mode):
    server = "--", sys.executable, Path(__file__).with_name("counting_mcp.py"), "."
    async with serving(server=server) as gateway:
        await gateway.trust()
        secret = {"client_id": "planner", "client_secret": "secret", "scopes": []}
        auth = ClientCredentialsAuth(gateway.url, issuer=gateway.issuer.url, **secret)
        async with (
            httpx2.AsyncClient(auth=auth, trust_env=False, timeout=30) as http,
            Client(streamable_http_client(gateway.url, http_client=http), mode=mode) as client,
        ):
            assert "count" in [each.name for each in (await client.list_tools()).tools]
            assert (await client.list_prompts()).prompts == []
            for number in "12":
                assert (await client.call_tool("count", {})).content[0].text == number
        (grant,) = await gateway.grants()
        assert (grant.subject, grant.trust) == (SUBJECT, gateway.agent)


async def test_refused_tokens_are_challenged_and_kept_secret(stack, gateway, site, caplog):
    caplog.set_level(logging.DEBUG, "capneg")
    good = gateway.token()
    claims = jwt.decode(good, options={"verify_signature": False})
    refused = {
        gateway.token(-1): "token_expired",
        gateway.token(aud="capneg"): "wrong_audience",
        gateway.token(aud="http://127.0.0.1:1/mcp"): "wrong_audience",
        gateway.token(sub="stranger"): "untrusted_subject",
        gateway.token(iss="https://other.example"): "untrusted_issuer",
        gateway.token(nbf=time.time() + 300): "token_not_yet_valid",
        gateway.token(aud=["capneg", gateway.url]): "wrong_audience",
        gateway.token(aud=gateway.url.removesuffix("/mcp")): "wrong_audience",
        gateway.token(cnf={"jkt": "abc"}): "bad_token",
        gateway.token(exp=None): "bad_token",
        jwt.encode(claims, "s" * 32, "HS256", {"kid": gateway.issuer.kid}): "bad_signature",
        jwt.encode(claims, None, "none"): "bad_signature",
        "junk": "bad_token",
    }
    for token, code in refused.items():
        response = await gateway.post(token)
        assert (response.status_code, denial(response.json())) == (401, code)
        assert response.headers["www-authenticate"].startswith('Bearer error="invalid_token", res')
    assert await gateway.outcome(good, call(), await gateway.session(good)) == OK

    async def audited():
        calls = await stack.calls(gateway.name)
        return any("tool:read" in each.items for each in calls) and calls

    seen = [await until(audited), await gateway.grants(), list(map(str, site.headers)), caplog.text]
    for token in (good, *list(refused)[:-1]):
        assert token.split(".")[1] not in repr(seen) + stack.log.read_text()


async def test_policy_restricts_and_refuses(stack, script, serving):
    script.set(pages=[[tool("read"), tool("send"), taking("pay", amount="integer")]])
    async with serving() as gateway:
        await gateway.trust()
        token = gateway.token()
        allow = {"tools": ["read", "pay"]}
        terms = {
            "arguments": {"pay": {"amount": {"min": 1, "max": 5}}},
            "budgets": [{"tool": "read", "calls": 1, "per": "1h"}],
        }
        try:
            await asyncio.to_thread(
                stack.set_policy, {"rules": [{"name": "few", "allow": allow} | terms]}
            )
            session = await gateway.session(token)
            for body, code in [
                (call("send"), "not_granted"),
                (call("pay", amount=5), None),
                (call("pay", amount=6), "not_granted"),
                (call(), None),
                (call(), "over_budget"),
            ]:
                assert await gateway.outcome(token, body, session) == (200, code)
            assert script.called() == ["pay", "read"]
            await asyncio.to_thread(stack.set_policy, {"rules": []})
            assert (await gateway.post(token, call("pay", amount=1), session)).status_code == 403
            assert (await gateway.post(gateway.token(sub=f"{SUBJECT}-2"))).status_code == 403
        finally:
            await asyncio.to_thread(stack.set_policy, OPEN_POLICY)
        await gateway.becomes(OK, token, call("send"), session)


async def test_a_session_is_its_subjects_and_outlasts_its_tokens(serving, script):
    async with serving() as gateway:
        await gateway.trust()
        short, other = gateway.token(4), gateway.token(sub=f"{SUBJECT}-2")
        session = await gateway.session(short)
        assert await gateway.outcome(other, call(), session) == (404, "no_session")
        assert await gateway.outcome(short, call("hang"), session) == (200, "token_expired")
        assert await gateway.outcome(short, call(), session) == (401, "token_expired")
        assert await gateway.outcome(gateway.token(), call(), session) == OK
        assert await gateway.outcome(short, call(), session) == (401, "token_expired")
        assert script.called() == ["hang", "read"]


async def test_an_open_call_outlives_short_credentials(stack, serving, script):
    async with serving() as gateway:
        await gateway.trust("--lifetime", "10s")
        token = gateway.token()
        hanging = asyncio.create_task(
            gateway.post(token, call("hang"), await gateway.session(token))
        )
        async with stack.store() as store:
            (first,) = await read_instances(store, gateway.agent)
        await eventually(lambda: time.time() > first.expires_at + 2)
        assert not hanging.done()
        await gateway.run("trust", "remove", gateway.agent)
        assert denial((await hanging).json()) == "revoked"
        assert (await gateway.post(token)).status_code == 401


@pytest.mark.parametrize("order", ["revoke", "end", "provider"])
async def test_a_revocation_reaches_every_replica_and_outlasts_them(stack, serving, order):
    async with serving() as gateway, serving(replica_of=gateway.name) as other:
        await gateway.trust()
        token, second = gateway.token(), other.token()
        session = await gateway.session(token)
        (grant,) = await gateway.grants()
        await other.session(second)
        if order == "provider":
            async with stack.connect(gateway.name) as provider:
                await provider.revoke(grant.id)
        elif order == "end":
            await gateway.run("instances", "end", f"{gateway.agent}~{grant.instance}")
        else:
            await gateway.run("revoke", grant.id)
        await other.becomes((403, "revoked"), second)
        await gateway.becomes((403, "revoked"), token, call(), session)
        assert await gateway.outcome(gateway.token()) == (403, "revoked")
        assert await gateway.outcome(gateway.token(sub=f"{SUBJECT}-2")) == OK
    async with serving(replica_of=gateway.name) as again:
        assert await again.outcome(again.token()) == (403, "revoked")


async def test_ending_an_instance_that_holds_no_grant_bars_its_subject(gateway):
    await gateway.session(token := gateway.token())
    (grant,) = await gateway.grants()
    await gateway.run("revoke", "--agent", gateway.agent)
    await gateway.run("instances", "end", f"{gateway.agent}~{grant.instance}")
    await gateway.run("lift", gateway.agent)
    await gateway.becomes((403, "revoked"), token)
    assert await gateway.outcome(gateway.token()) == (403, "revoked")


@pytest.mark.parametrize("suffix", ["", "/", "/mcp/"])
async def test_a_url_names_one_gateway_and_never_joins(stack, serving, site, suffix):
    server = "--upstream", site.url
    async with serving(server=server) as gateway, serving(server=server) as other:
        origin = gateway.url.removesuffix("/mcp")
        await gateway.trust(audience=origin + suffix)
        assert (await other.post(other.token())).status_code == 401
        await other.trust("--join-only")
        assert (await other.post(other.token())).status_code == 401
        for audience in (origin, gateway.url, f"{gateway.url}/", origin.upper()):
            assert await gateway.outcome(gateway.token(aud=audience)) == OK
            for named in (audience, [audience, "capneg"]):
                refusal = post_join(stack, gateway.token(aud=named)).json()
                assert refusal["error"]["code"] == "wrong_audience"
        assert post_join(stack, gateway.token(aud="capneg")).status_code == 200


async def test_a_platforms_own_url_joins_by_a_join_only_entry(stack, gateway):
    token = gateway.token(aud=(url := "https://kubernetes.default.svc"))
    assert "--join-only" in post_join(stack, token).json()["error"]["message"]
    assert post_join(stack, gateway.token(aud=[url, "capneg"])).status_code == 403
    await gateway.trust("--join-only", audience=url)
    assert post_join(stack, token).status_code == 200
    entry = "trust", "add", "x", "--issuer", gateway.issuer.url, "--subject", "x", "--agent", "x"
    for flags in ((gateway.url, "--join-only"), (url,)):
        assert "--audience" in (await gateway.run(*entry, "--audience", *flags, code=2)).stderr


async def test_instances_of_a_replica_that_is_gone_make_room(stack, serving, site, monkeypatch):
    server = "--upstream", site.url
    monkeypatch.setattr(gateways, "_MOST_OF_A_PROVIDER", 2)
    monkeypatch.setattr(gateways, "_CONNECTING_SECONDS", 0)
    path = stack.folder / "controller.creds"
    async with serving(server=server) as stays, stack.store() as store:
        await stays.trust()
        await stays.session(stays.token())
        (kept,) = await read_instances(store, stays.agent)
        async with (
            contextlib.aclosing(TokenVerifier(store)) as verifier,
            contextlib.AsyncExitStack() as exits,
        ):
            access = read_credentials(path, ControllerCredentials).bus
            await (bus := Bus()).open(access, name="test", inbox="capneg-controller-inbox")
            exits.push_async_callback(bus.shut)
            service = gateways._Service(Control(store, stack.operator), bus, verifier)
            token = await verifier.verify(stays.token(), gateway=stays.url)
            async with serving(server=server, replica_of=stays.name) as leaves:
                await leaves.session(leaves.token())
                with pytest.raises(Unavailable, match="as many instances"):
                    await service._check_room(token, stays.name, "0" * 20)
            service._reclaims.buckets.clear()
            await service._check_room(token, stays.name, "0" * 20)
        assert await read_instances(store, stays.agent, live=True) == [kept]


async def test_whoever_confirms_sees_the_subject(stack, script, serving):
    script.set(pages=[[tool("send")]])
    rule = {"name": "ask", "allow": {"tools": ["*"]}, "confirm": [{"tool": "send"}]}
    async with serving() as gateway:
        await gateway.trust()
        await asyncio.to_thread(stack.set_policy, {"rules": [rule]})
        try:
            await gateway.post(token := gateway.token(), call("send"), await gateway.session(token))
            (grant,) = await gateway.grants()
            who = f"{gateway.agent}~{grant.instance} ({SUBJECT})"
            assert who in (await gateway.run("confirmations")).stdout

            async def is_audited():
                return who in (await gateway.run("audit", "calls")).stdout

            await until(is_audited)
        finally:
            await asyncio.to_thread(stack.set_policy, OPEN_POLICY)


async def test_holds_and_removals_end_access_while_they_last(gateway):
    token = gateway.token()
    await gateway.session(token)
    await gateway.run("revoke", "--agent", gateway.agent)
    assert (await gateway.post(token)).status_code == 403
    await gateway.run("lift", gateway.agent)
    await gateway.becomes(OK, token)
    await gateway.run("trust", "remove", gateway.agent)
    assert (await gateway.post(token)).status_code == 401
    await gateway.trust()
    await gateway.becomes(OK, token)
    await gateway.run("remove", gateway.agent)
    assert (await gateway.post(token)).status_code in (401, 403)


async def test_a_token_gives_a_gateway_nothing_but_grants_of_its_own(stack, serving):
    async with serving() as gateway, serving() as second:
        await gateway.trust(audience=gateway.url)
        token = gateway.token()
        assert await gateway.outcome(token) == OK
        assert (await second.post(second.token())).status_code == 401
        for each in (token, gateway.token(aud=["capneg", gateway.url])):
            assert post_join(stack, each).json()["error"]["code"] == "wrong_audience"
        async with stack.connect(second.name) as other:
            with pytest.raises(InvalidInput, match="not the URL"):
                await Sponsor(other, "vault").admit(gateway.token(aud="vault"), InstanceKeys())
            sponsor, keys = Sponsor(other, gateway.url), InstanceKeys()
            async with sponsor.agent_with(
                (await sponsor.admit(token, keys)).credentials, keys
            ) as a:
                with pytest.raises(Denied, match="may only hold"):
                    await a.negotiate(gateway.name, asking(a))
                grant = await a.negotiate(second.name, asking(a))
                with pytest.raises(Denied, match="cannot be exchanged"):
                    await other.exchange(grant, gateway.name, asking(other), skill="any")


async def test_junk_and_known_tokens_do_not_reach_the_controller(gateway, monkeypatch):
    asked, admit = [], Sponsor.admit
    monkeypatch.setattr(Sponsor, "admit", lambda *given: asked.append(given[1]) or admit(*given))
    token = gateway.token()
    junk = [gateway.token()[:-8] + "AAAAAAAA" for _ in range(60)]
    outcomes = await asyncio.gather(*map(gateway.outcome, [*junk, token, token, token]))
    assert outcomes == [(401, "bad_signature")] * len(junk) + [OK] * 3
    assert await gateway.outcome(token) == OK
    assert asked == [token]
    gateway.issuer.rotate()
    assert await gateway.outcome(gateway.token()) == OK
    gateway.issuer.rotate()
    gateway.issuer.is_down = True
    assert await gateway.outcome(gateway.token()) == (503, "issuer_unavailable")
    assert await gateway.outcome(token) == OK


async def test_the_client_that_is_idle_longest_makes_room(gateway, monkeypatch):
    monkeypatch.setattr(bearers, "MOST_CLIENTS", 2)
    tokens = [gateway.token(sub=f"{SUBJECT}-{n}") for n in range(3)]
    sessions = [await gateway.session(token) for token in tokens]
    assert await gateway.outcome(tokens[1], call(), sessions[1]) == OK
    assert await gateway.outcome(tokens[0], call(), sessions[0]) == (404, "no_session")
    assert await gateway.outcome(tokens[0]) == OK
    assert len({each.instance for each in await gateway.grants()}) == 3


async def test_behind_a_proxy_with_a_path(serving):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    async with serving("--listen", address, "--public-url", "https://a.example/git") as gateway:
        await gateway.trust()
        token, gateway.url = gateway.token(), f"http://{address}/mcp"
        for path in ("", "/mcp", "/git/mcp"):
            found = await gateway.http.get(f"http://{address}{WELL_KNOWN}{path}")
            assert found.json()["resource"] == "https://a.example/git/mcp"
        challenge = (await gateway.post(None)).headers["www-authenticate"]
        assert f'"https://a.example/git{WELL_KNOWN}/mcp"' in challenge
        assert await gateway.outcome(token) == OK
        assert await gateway.outcome(gateway.token()) == (401, "wrong_audience")


async def test_however_much_later_only_a_newer_token_returns(stack, gateway, monkeypatch):
    now, year = int(time.time()), 365 * 86400
    await gateway.session(gateway.token(iat=None, exp=(ends := now + 2 * year)))
    await gateway.run("revoke", (await gateway.grants())[0].id)
    monkeypatch.setattr(gateways, "time", SimpleNamespace(time=lambda: now + year))
    async with stack.store() as store, contextlib.aclosing(TokenVerifier(store)) as verifier:
        service = gateways._Service(Control(store, stack.operator), None, verifier)
        token = await verifier.verify(gateway.token(2 * year), gateway=gateway.url)
        for claims in ({"iat": now}, {"iat": now + 25}, {"exp": ends}):
            with pytest.raises(Denied, match="from before a revocation"):
                await service._check_not_barred(token._replace(claims=claims), gateway.name)
        for claims in ({"iat": now + 300}, {"exp": ends + 300}):
            await service._check_not_barred(token._replace(claims=claims), gateway.name)


async def test_known_tokens_work_while_no_controller_answers(gateway, monkeypatch):
    token = gateway.token()
    session = await gateway.session(token)
    monkeypatch.setattr("capneg._client.sponsor.KIND", "unheard")
    assert await gateway.outcome(gateway.token()) == (503, "controller_unavailable")
    assert await gateway.outcome(token, call(), session) == OK


async def test_a_client_that_holds_no_grant_is_cut_off_too(gateway):
    await gateway.run("revoke", "--agent", gateway.agent)
    token = gateway.token()
    assert (await gateway.post(token)).status_code == 403
    await gateway.run("trust", "remove", gateway.agent)
    await gateway.trust()
    await gateway.becomes(OK, token)


async def test_a_bar_follows_the_issuer_and_subject_through_other_entries(stack, gateway):
    await gateway.session(token := gateway.token())
    first, (grant,) = gateway.agent, await gateway.grants()
    await gateway.trust(audience=gateway.url)
    async with stack.connect(gateway.name) as provider:
        sponsor = Sponsor(provider, gateway.url)
        assert (await sponsor.admit(token, InstanceKeys())).credentials.name == gateway.agent
        await gateway.run("revoke", grant.id)
        async with stack.store() as store:
            assert await read_instances(store, gateway.agent, live=True) == []
        with pytest.raises(Denied, match="is revoked"):
            await sponsor.admit(token, InstanceKeys())
        await gateway.run("trust", "remove", first)
        with running_issuer() as gateway.issuer:
            entry = "--issuer", gateway.issuer.url, "--audience", "capneg", "--subject", SUBJECT
            await gateway.run("trust", "add", first, *entry, "--agent", first)
            await sponsor.admit(gateway.token(), InstanceKeys())
