"""`capneg.connect(join=…)`, and the commands that take --join."""

import asyncio
import contextlib
import json
import logging
import socket
import subprocess
import sys
import time
from unittest import mock

import httpx
import pytest

import capneg
from capneg._client import joining
from capneg._client.upkeep import upkeep_of
from capneg._paths import Protected
from capneg._tasks import end
from capneg_ops.admin.folder import Folder
from capneg_ops.controller import cutoff, serving
from capneg_ops.stack import supervisor
from capneg_ops.stack.network import Exposure
from capneg_schemas.documents import Policy, convert
from tests.support.commands import command
from tests.support.issuer import SUBJECT, join_request, post_join, running_issuer
from tests.support.processes import CAPNEG, background, cli, frozen
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import eventually, until, wait_for

ECHO = {"require": {"tools": ["echo"]}}
CODER = "system:serviceaccount:team-a:coder"


async def echo(number: int) -> int:
    return number


@pytest.fixture
def own_stack(tmp_path):
    with running_stack(tmp_path) as running:
        yield running


def joiner(stack, issuer, path, **claims):
    issuer.write_token(path, **claims)
    return capneg.connect(join=stack.info["join_url"], token_file=path)


def expiry(agent):
    return agent._channel.identity.credentials.expires_at


async def test_a_workload_joins_by_its_environment_until_its_entry_is_removed(
    stack, issuer, tmp_path, monkeypatch
):
    name, (coder,) = issuer.trusted_by(stack), await stack.enrol("coder")
    monkeypatch.setenv("CAPNEG_JOIN", stack.info["join_url"])
    monkeypatch.setenv("CAPNEG_TOKEN_FILE", str(token := issuer.write_token(tmp_path / "token")))
    async with stack.connect(coder) as provider, capneg.connect() as planner:
        await provider.serve([echo])
        grant = await planner.negotiate(coder, ECHO)
        assert (planner.name, await grant.call("echo", {"number": 1})) == (name, 1)
        flags = "--join", stack.info["join_url"], "--token-file", token
        called = await asyncio.to_thread(cli, "call", coder, "echo", "number=2", *flags)
        assert called.stdout == "2\n"

        await asyncio.to_thread(stack.command, "trust", "remove", name)
        with pytest.raises(capneg.Error):
            await grant.call("echo", {"number": 1}, timeout=0.5)
    with pytest.raises(capneg.Denied, match="issuer is not trusted"):
        await capneg.connect()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"join": "http://join.example", "token_file": "token"}, "must be https"),
        ({"join": "https://join.example"}, "CAPNEG_TOKEN_FILE"),
        ({"join": "https://join.example", "token_file": "eyJhbGciOi.x.y"}, "not the token"),
        ({"join": "https://join.example", "credentials": "a.creds"}, "not both"),
    ],
)
def test_bad_ways_to_join_are_refused_before_anything_is_sent(options, cause):
    with pytest.raises(capneg.InvalidInput, match=cause):
        capneg.connect(**options)


@pytest.mark.parametrize("form", ['"TOKEN"', '{"value": "TOKEN"}', "Bearer TOKEN", "a password"])
async def test_a_file_with_anything_but_a_jwt_is_named_and_not_sent(issuer, tmp_path, form):
    (path := tmp_path / "wrapped").write_text(form.replace("TOKEN", issuer.token()))
    with pytest.raises(capneg.InvalidInput, match=r"wrapped.*only a JWT"):
        await capneg.connect(join=issuer.url, token_file=path)
    assert not issuer.requests


@pytest.mark.environment
async def test_fifty_instances_outlive_their_credentials_and_show_apart(
    own_stack, issuer, tmp_path
):
    name = issuer.trusted_by(own_stack, "--lifetime", "20s")
    coder = issuer.trusted_by(own_stack, "--lifetime", "20s", agent="coder", subject=CODER)
    paths = [tmp_path / f"token-{number}" for number in range(50)]
    async with contextlib.AsyncExitStack() as held:
        enter = held.enter_async_context
        await (await enter(joiner(own_stack, issuer, tmp_path / "c", sub=CODER))).serve([echo])
        pods = [joiner(own_stack, issuer, p, sub=f"{SUBJECT}-{p.name}") for p in paths]
        await asyncio.gather(*map(enter, pods))
        grants = await asyncio.gather(*(pod.negotiate(coder, ECHO) for pod in pods))
        first_end = max(map(expiry, pods))
        issuer.rotate()
        for path in paths:
            # A busy disk could block the loop for longer than these credentials last.
            await asyncio.to_thread(issuer.write_token, path, sub=f"{SUBJECT}-{path.name}")
        while time.time() < first_end + 3:
            calls = (grant.call("echo", {"number": n}) for n, grant in enumerate(grants))
            assert await asyncio.gather(*calls) == list(range(50))
            await asyncio.sleep(0.5)
        await asyncio.gather(*(pod.negotiate(coder, ECHO) for pod in pods))
    instances = [record.instance for record in await own_stack.records(name)]
    assert (len(instances), len(set(instances))) == (100, 50)
    assert set(instances) == {pod._channel.instance for pod in pods}


@pytest.mark.environment
async def test_renewals_lose_no_call_item_or_heartbeat(
    own_stack, issuer, tmp_path, monkeypatch, caplog
):
    async def count():
        for number in range(10**9):
            yield number
            await asyncio.sleep(0.001)

    async def follow(grant):
        expected = 0
        async for number in grant.stream("count"):
            assert number == expected
            expected += 1

    async def call(grant):
        for number in range(10**9):
            assert await grant.call("echo", {"number": number}) == number

    async def negotiate():
        while True:
            grant = await planner.negotiate(coder, ECHO)
            assert await grant.call("echo", {"number": 0}) == 0
            await asyncio.sleep(0.2)

    monkeypatch.setattr(joining, "_RENEWAL_POINT", (0.05, 0.1))
    issuer.trusted_by(own_stack, "--lifetime", "10s")
    coder = issuer.trusted_by(own_stack, "--lifetime", "10s", agent="coder", subject=CODER)
    async with (
        joiner(own_stack, issuer, tmp_path / "coder", sub=CODER) as provider,
        joiner(own_stack, issuer, tmp_path / "planner") as planner,
        asyncio.TaskGroup() as group,
    ):
        await provider.serve([echo, count])
        grant = await planner.negotiate(coder, {"require": {"tools": ["echo", "count"]}})
        work = follow(grant), negotiate(), call(grant), call(grant)
        tasks, end = [group.create_task(each) for each in work], expiry(planner) + 8
        await eventually(lambda: time.time() > end)
        channels = planner._channel, provider._channel, upkeep_of(provider._channel).channel
        assert [(c._bus.is_connected, c._bus.stats["reconnects"]) for c in channels] == [
            (True, 0)
        ] * 3
        for task in tasks:
            task.cancel()
    assert "Violation" not in (own_stack.folder / "logs" / "nats.log").read_text()
    assert not [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.environment
async def test_it_outlasts_an_outage_a_blocked_loop_and_a_lapse(own_stack, issuer, tmp_path):
    async def works():
        with contextlib.suppress(capneg.Unavailable):
            return await (await planner.negotiate(coder, ECHO)).call("echo", {"number": 1})

    issuer.trusted_by(own_stack, "--lifetime", "10s")
    (coder,), token = await own_stack.enrol("coder"), tmp_path / "token"
    async with own_stack.connect(coder) as provider, joiner(own_stack, issuer, token) as planner:
        await provider.serve([echo])
        instance, end = planner._channel.instance, expiry(planner)
        with frozen(own_stack.process.pid):
            await eventually(lambda: time.time() > end - 4)
            assert await works()
        wait_for(lambda: time.time() > end + 1)
        assert expiry(planner) > end
        await planner.negotiate(coder, ECHO)

        issuer.write_token(token, seconds=-1)
        await eventually(lambda: time.time() > expiry(planner) + 2)
        assert not planner._channel._bus.is_connected
        issuer.write_token(token)
        await until(works)
        assert planner._channel.instance == instance


@pytest.mark.environment
async def test_a_new_broker_key_reaches_it_before_its_renewal(own_stack, issuer, tmp_path):
    issuer.trusted_by(own_stack)
    async with joiner(own_stack, issuer, tmp_path / "token") as planner:
        before = planner._channel.broker_keys[0].text
        await asyncio.to_thread(own_stack.command, "rotate", "broker")
        await asyncio.to_thread(own_stack.command, "rotate", "broker", "--retire", "--force")
        assert not await planner.find(ECHO)
        assert before not in [key.text for key in planner._channel.broker_keys]


FORKING = """
import os, sys, capneg
request = {"require": {"tools": ["echo"]}}
with capneg.connect_sync() as agent, agent.lease(sys.argv[1], request) as lease:
    grant = lease.grant
    if os.fork() == 0:
        try:
            grant.call("echo", {"number": 1})
        except capneg.InvalidInput as error:
            print(error.code, lease.call("echo", {"number": 2}), flush=True)
        os._exit(0)
    os.wait()
    print(grant.call("echo", {"number": 3}))
"""


@pytest.mark.environment
async def test_a_forked_child_is_an_instance_of_its_own(stack, issuer, tmp_path):
    name, (coder,) = issuer.trusted_by(stack), await stack.enrol("coder")
    token = issuer.write_token(tmp_path / "token")
    env = {"CAPNEG_JOIN": stack.info["join_url"], "CAPNEG_TOKEN_FILE": str(token)}
    async with stack.connect(coder) as provider:
        await provider.serve([echo])
        ran = await asyncio.to_thread(cli, "-c", FORKING, coder, program=sys.executable, env=env)
    assert ran.stdout == "forked 2\n3\n"
    assert len({record.instance for record in await stack.records(name)}) == 2


@pytest.mark.environment
async def test_the_sidecar_and_the_shell_commands_join(stack, issuer, tmp_path):
    issuer.trusted_by(stack)
    coder = issuer.trusted_by(stack, agent="coder", subject=CODER)
    join, log = ("--join", stack.info["join_url"], "--token-file"), tmp_path / "log"
    ours, theirs = issuer.write_token(tmp_path / "a"), issuer.write_token(tmp_path / "b", sub=CODER)
    (offer := tmp_path / "offer.json").write_text(json.dumps({"agent": coder, "tools": ["echo"]}))
    with background([CAPNEG, "advertise", offer, *join, theirs], log):
        wait_for(lambda: "is advertising" in log.read_text())
        assert coder in command("find", "-", *join, ours, input=json.dumps(ECHO)).stdout
        with background([CAPNEG, "sidecar", *join, ours], out := tmp_path / "sidecar"):
            url = wait_for(lambda: out.read_text().partition("\n")[0])
            async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
                answer = await client.post(
                    "v1/negotiate", json={"provider": coder, "request": ECHO}
                )
            assert answer.json()["decision"]["outcome"] == "agreed"


@pytest.mark.environment
async def test_strangers_at_the_same_address_do_not_keep_a_workload_out(own_stack, issuer):
    issuer.trusted_by(own_stack)
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:

        async def status(body):
            return (await client.post(own_stack.info["join_url"], json=body)).status_code

        bad, good = join_request("nothing"), join_request(issuer.token())
        assert set(await asyncio.gather(*(status(bad) for _ in range(300)))) == {403}
        assert set(await asyncio.gather(*(status(good) for _ in range(60)))) == {200, 429}
        assert await status(join_request(issuer.token())) == 200
    assert own_stack.log.read_text().count("refused a join") < 300


@pytest.mark.environment
async def test_the_route_and_the_issuer_are_reached_over_tls(tmp_path):
    certificate, key, bearer = tmp_path / "tls.pem", tmp_path / "tls.key", tmp_path / "bearer"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 1 -addext"
    files = "-keyout", key, "-out", certificate
    await asyncio.to_thread(
        subprocess.run, [*making.split(), "subjectAltName=IP:127.0.0.1", *files], check=True
    )
    tls = "--tls-cert", certificate, "--tls-key", key, "--tls-ca", certificate
    with (
        running_stack(tmp_path, OPEN_POLICY, *tls) as stack,
        running_issuer(tls=(certificate, key)) as issuer,
    ):
        issuer.bearer = "the-controllers-token"
        bearer.write_text(issuer.bearer)
        name = issuer.trusted_by(stack, "--lifetime", "10s")
        assert post_join(stack, issuer.token()).status_code == 503
        stack.command(
            "trust", "update", name, "--jwks-ca", certificate, "--jwks-token-file", bearer
        )
        way = {"join": stack.info["join_url"], "token_file": issuer.write_token(tmp_path / "token")}
        with pytest.raises(capneg.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await capneg.connect(**way, timeout=1)
        async with capneg.connect(**way, join_ca=certificate) as agent:
            end = expiry(agent)
            await eventually(lambda: time.time() > end + 1)
            assert not await agent.find(ECHO)
            assert agent._channel._bus.stats["reconnects"] == 0
            # asyncio warns of a TLS stream that asks to stay half open.
            assert not agent._channel._bus._stream().get_protocol().eof_received()


@pytest.mark.environment
def test_up_names_the_join_port_that_is_taken(tmp_path):
    with running_stack(tmp_path) as stack:
        port = httpx.URL(stack.info["join_url"]).port
    with socket.create_server(("127.0.0.1", port)):
        assert f"the join route needs port {port}" in stack.cli("up", code=3).stderr


@pytest.mark.environment
async def test_up_restarts_a_controller_that_has_stopped(tmp_path, monkeypatch, caplog):
    @contextlib.asynccontextmanager
    async def noting(*arguments):
        async with real(*arguments) as buses:
            started.append(buses)
            yield buses

    real, started = serving.serving_controller, []
    monkeypatch.setattr(serving, "serving_controller", noting)
    policy = convert(OPEN_POLICY, Policy, "policy")
    async with supervisor.running_stack(Folder(tmp_path / "stack"), policy, 1, Exposure()) as stack:
        supervising = asyncio.create_task(stack.supervise())
        await started[0][0].shut()
        await eventually(lambda: "the controller runs again" in caplog.text)
        async with httpx.AsyncClient(trust_env=False) as client:
            assert (await client.get(f"{stack.join_url}/readyz")).status_code == 200
        with mock.patch.object(cutoff.Account, "reconcile", side_effect=KeyError("a bug")):
            await eventually(lambda: "the controller has stopped: 'a bug'" in caplog.text)
        await eventually(lambda: caplog.text.count("the controller runs again") > 1)
        await end(supervising)
    assert "the controller has stopped: NATS closed the connection" in caplog.text


def test_a_rotated_token_stays_as_unreadable_as_the_first(tmp_path):
    (volume := tmp_path / "tokens").mkdir()
    (volume / "..data").symlink_to("..first")
    (volume / "token").symlink_to("..data/token")
    assert str(volume) in Protected((), [volume / "token"], None).own.secret
