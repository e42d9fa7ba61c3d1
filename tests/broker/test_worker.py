"""`capneg worker`, against a NATS and a Redis that capneg did not start."""

import asyncio
import contextlib
import signal

import pytest
import redis

import capneg
from capneg_ops.stack.network import free_ports, is_free
from capneg_ops.stack.servers import find_programs
from tests.support.commands import command
from tests.support.documents import needing, offering
from tests.support.processes import CAPNEG, background
from tests.support.stack import Stack
from tests.support.waiting import eventually, wait_for
from tests.support.wire import wire_agent


@pytest.fixture
def own_servers(tmp_path):
    nats_program, redis_program = find_programs()
    nats_port, redis_port = free_ports(2)
    redis_url, log = f"redis://127.0.0.1:{redis_port}", tmp_path / "servers.log"
    urls = ["--nats-url", f"nats://127.0.0.1:{nats_port}", "--redis-url", redis_url]
    command("setup", "--dir", tmp_path / "keys", *urls)
    (tmp_path / "policy.yaml").write_text("rules: [{name: all, allow: {tools: ['*']}}]")
    (tmp_path / "nats.conf").write_text(
        f"listen: 127.0.0.1:{nats_port}\ninclude keys/nats-accounts.conf\n"
        f"jetstream {{ store_dir: '{tmp_path}', max_file: 8GB }}"
    )
    redis_flags = ["--bind", "127.0.0.1", "--port", redis_port, "--dir", tmp_path, "--save", ""]
    with (
        background([nats_program, "-c", tmp_path / "nats.conf"], log, cwd=tmp_path),
        background([redis_program, *redis_flags], log),
        redis.Redis.from_url(redis_url) as client,
    ):
        wait_for(lambda: not any(is_free("127.0.0.1", port) for port in (nats_port, redis_port)))
        yield Stack(tmp_path / "keys", None, log), client


@contextlib.contextmanager
def worker(stack, **settings):
    """Set by variables alone."""
    log = stack.folder / "worker.log"
    stack.command("policy", "set", stack.folder.parent / "policy.yaml")
    env = {
        "CAPNEG_CREDS": (stack.folder / "worker.creds").read_text(),
        "CAPNEG_POLICY": str(stack.folder.parent / "policy.yaml"),
    }
    with background([CAPNEG, "worker"], log, env | settings) as process:
        wait_for(lambda: "ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process, log


async def test_sigterm_finishes_the_work_in_hand_and_the_backlog(own_servers):
    """A trap of nats-py: draining cuts off work in hand
    (https://github.com/nats-io/nats.py/issues/100), and fails during a reconnection. capneg drains
    the subscription, awaits the work, then closes."""
    stack, client = own_servers
    (name,) = await stack.enrol("solo")
    with worker(stack, CAPNEG_CONCURRENCY="3") as (process, log):
        async with wire_agent(stack.creds(name)) as agent:
            descriptor = offering(agent, "read_file")
            await agent.send(agent.message("advertise", generation=1, descriptor=descriptor))
            # Each negotiation is now held up where it spends its allowance.
            client.client_pause(20_000, all=False)
            replies = asyncio.gather(
                *(agent.send(agent.negotiation(name, needing(agent))) for _ in range(10))
            )
            await agent.send(agent.message("follow"))
            await eventually(lambda: client.info("clients")["blocked_clients"])
            process.send_signal(signal.SIGTERM)
            await eventually(lambda: "finishing" in log.read_text())
            client.client_unpause()
            granted = [reply["id"] for reply in await replies if reply["token"]]
        assert process.wait(30) == 0
    assert len(granted) == 10
    assert sorted(granted) == sorted(record.grant_id for record in await stack.records(name))


async def test_a_call_waits_for_a_worker_until_its_deadline(own_servers):
    """A trap of nats-py: with no subscriber a request fails at once. capneg retries until the
    deadline.

    A trap of JetStream: a stream on a request's subject answers the caller itself. capneg keeps
    streams off the agents' subjects."""
    stack, _ = own_servers
    (name,) = await stack.enrol("solo")
    async with stack.connect(name, timeout=30) as agent:
        with pytest.raises(capneg.Unavailable) as nobody:
            await agent.negotiate(name, needing(agent), timeout=0.5)
        assert nobody.value.code == "no_workers"
        waiting = asyncio.create_task(agent.negotiate(name, needing(agent)))
        with worker(stack):
            await agent.advertise(offering(agent, "read_file"))
            assert (await waiting).decision.outcome == "agreed"


async def test_a_reply_larger_than_nats_carries_is_an_error_and_harms_nothing(own_servers):
    stack, _ = own_servers
    (name,) = await stack.enrol("solo")
    with worker(stack) as (process, _):
        async with stack.connect(name, timeout=30) as agent:
            await agent.advertise(offering(agent, "read_file"))
            with pytest.raises(capneg.InvalidInput, match="the reply takes") as too_large:
                await agent.negotiate(name, needing(agent, *(f"t{n:0100}" for n in range(5000))))
            assert too_large.value.code == "too_large"
            await agent.negotiate(name, needing(agent))
        assert process.poll() is None


def test_a_worker_says_why_it_cannot_start(own_servers, tmp_path):
    stack, _ = own_servers
    policy = ["--policy", tmp_path / "policy.yaml"]
    nowhere = f"127.0.0.1:{free_ports(1)[0]}"
    assert "no policy is stored" in stack.cli("worker", code=2).stderr
    failed = stack.cli("worker", *policy, "--redis-url", f"http://:secret@{nowhere}", code=2)
    assert "is not a URL such as redis://" in failed.stderr
    assert "secret" not in failed.stderr
    failed = stack.cli("worker", *policy, "--nats-url", f"nats://{nowhere}", code=3)
    assert f"cannot reach NATS at nats://{nowhere}" in failed.stderr
    assert "capneg setup" in stack.cli("up", *policy, code=2).stderr
