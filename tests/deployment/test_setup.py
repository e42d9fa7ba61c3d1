"""`capneg setup`, for a NATS that others use too and for services that each have a volume."""

import json
import re
import shutil

import pytest

from capneg_ops.admin.nats_auth import new_seed, public_key
from capneg_ops.admin.replicas import check_replicas
from capneg_ops.bench.servers import addresses, nats_cluster
from capneg_ops.jetstream import on_stream, stream_names
from tests.deployment.servers import HOST, agree
from tests.deployment.shared_nats import certificate, tls_setting, write_accounts
from tests.support.commands import command

URLS = ["--nats-url", "nats://nats", "--private-network", "--redis-url", "redis://redis"]


async def test_agents_negotiate_on_another_operators_cluster_with_tls_and_replicas(site):
    ports, (redis_port,), account = site.ports(3), site.ports(1), new_seed("account")
    flags = ["--tls-ca", certificate(site.folder), "--nats-account", public_key(account)]
    flags += ["--agent-url", (agent_url := f"tls://{HOST}:{ports[2]}")]
    told = site.set_up(addresses(ports, "tls://"), f"redis://{HOST}:{redis_port}", *flags).stdout
    (signing_key,) = re.findall(r"signing key (\w+)", told)
    write_accounts(site.folder / "theirs.conf", account, signing_key, new_seed("account"))
    nats_cluster(site, ports, tls_setting(site.folder), accounts="theirs.conf")
    site.redis(redis_port)

    # As before a restore, there is no stream that could tell of the cluster.
    async with site.stack.store() as store:
        for name in await stream_names(store):
            await on_stream(store, "DELETE", name)
        await check_replicas(store, 3)
        assert await stream_names(store) == []

    streams = site.json("store", "replicas", 3)
    assert "capneg-decisions" in [each["stream"] for each in streams]
    assert {(each["replicas"], each["current"]) for each in streams} == {(3, 3)}
    site.worker()
    async with site.pair() as (planner, coder):
        await agree(planner, coder)
    assert json.loads(site.stack.creds(coder.name).read_text())["bus"]["url"] == agent_url
    assert re.search(r"capneg-decisions +1 .* of 3", site.stack.command("store", "status").stdout)


def test_lost_keys_are_not_replaced_while_services_hold_their_secrets(tmp_path):
    setup = ["setup", "--dir", tmp_path / "keys", "--secrets", tmp_path, *URLS]
    command(*setup)
    credentials = (tmp_path / "worker" / "worker.creds").read_bytes()
    shutil.rmtree(tmp_path / "keys")
    assert "was made from other keys" in command(*setup, code=2).stderr
    assert (tmp_path / "worker" / "worker.creds").read_bytes() == credentials


def test_a_new_address_reaches_the_services_with_the_same_keys(tmp_path):
    def worker_after(*flags):
        command("setup", "--dir", tmp_path / "keys", "--secrets", tmp_path, *URLS, *flags)
        return json.loads((tmp_path / "worker" / "worker.creds").read_text())

    before, after = worker_after(), worker_after("--nats-url", "nats://moved")
    assert (after["bus"]["url"], after["signing_key"]) == ("nats://moved", before["signing_key"])


def set_up(folder, *flags, code=0):
    """It connects to nothing."""
    return command("setup", "--dir", folder, "--redis-url", "redis://127.0.0.1", *flags, code=code)


@pytest.mark.parametrize(
    "flags",
    [
        ["--nats-url", "nats://remote.invalid"],
        ["--nats-url", "nats://192.0.2.1:4222"],
        ["--nats-url", "nats://127.0.0.1,nats://remote.invalid"],
        ["--nats-url", "nats://localhost:hush@remote.invalid"],
        ["--nats-url", "nats://127.0.0.1.remote.invalid"],
        ["--nats-url", "tls://remote.invalid", "--agent-url", "nats://remote.invalid"],
    ],
)
def test_a_plain_link_beyond_loopback_needs_the_operators_word(tmp_path, flags):
    refusal = set_up(tmp_path, *flags, code=2).stderr
    assert refusal.startswith(f"capneg: {flags[-2]}: the link to ")
    assert "--private-network" in refusal
    assert "hush" not in refusal
    assert not list(tmp_path.glob("*.*"))
    set_up(tmp_path, *flags, "--private-network")
    # The folder remembers --agent-url, but not that the network was private.
    set_up(tmp_path, *flags[:2], code=2)


def test_a_link_on_loopback_or_with_tls_needs_no_word(tmp_path):
    for url in ("nats://127.0.0.1,nats://[::1]:4222,nats://localhost", "tls://remote.invalid"):
        set_up(tmp_path / "keys", "--nats-url", url)
    authority = "--tls-ca", certificate(tmp_path)
    set_up(tmp_path / "keys", "--nats-url", "nats://remote.invalid", *authority)


def test_a_worker_takes_a_plain_link_only_on_the_operators_word(tmp_path):
    set_up(tmp_path, "--nats-url", "tls://remote.invalid")
    # The missing policy ends it before it could connect.
    worker = ["worker", "--dir", tmp_path, "--policy", tmp_path / "absent.yaml"]
    worker += ["--nats-url", "nats://remote.invalid"]
    assert "--private-network" in command(*worker, code=2).stderr
    assert "absent.yaml" in command(*worker, "--private-network", code=2).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--nats-account", "A" * 55 + "B"], "not an account's public key"),
        (["--nats-account", new_seed("account")], "not an account's public key"),
        (["--agent-url", "broker.example"], "not a NATS URL"),
        (["--secrets", "s", "--redis-url", "redis://:mine@redis"], "with no password"),
    ],
    ids=["mistyped", "seed", "url", "password"],
)
def test_bad_input_writes_no_key(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in command("setup", "--dir", "keys", *URLS, *flags, code=2).stderr
    assert not list(tmp_path.rglob("*.json"))
