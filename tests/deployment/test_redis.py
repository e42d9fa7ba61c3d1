"""A worker on Redis Sentinel and on Redis Cluster."""

import asyncio

import pytest

from capneg import InvalidInput, Unavailable
from capneg_workers.redis_link import check_redis_url, open_redis
from capneg_workers.redis_url import read_group
from tests.deployment.servers import HOST, addresses, agree, holds
from tests.support.documents import needing
from tests.support.waiting import eventually, wait_for

SLOTS = [(0, 5000), (5001, 11000), (11001, 16383)]


def sentinel_group(site, *settings):
    """The URL, whose first sentinel is down; the master's process; the replica; the sentinel."""
    master, replica, absent, watcher = site.ports(4)
    shared = ["requirepass p@ss", "masterauth p@ss", "repl-diskless-sync-delay 0", *settings]
    process = site.redis(master, *shared)
    site.redis(replica, *shared, f"replicaof {HOST} {master}")
    follower = site.redis_client(replica, "p@ss")
    wait_for(lambda: holds(lambda: follower.info()["master_link_status"] == "up"))
    watching = [f"monitor main {HOST} {master} 1", "auth-pass main p@ss"]
    watching += ["down-after-milliseconds main 500", "failover-timeout main 3000"]
    lines = ["requirepass a+b", *(f"sentinel {line}" for line in watching)]
    site.redis(watcher, *lines, flags=["--sentinel"])
    url = f"redis+sentinel://:p%40ss@{addresses([absent, watcher])}/main?sentinel_password=a+b"
    return url, process, follower, site.redis_client(watcher, "a+b")


def cluster(site):
    ports, buses = site.ports(3), site.ports(3)
    for port, bus in zip(ports, buses, strict=True):
        site.redis(port, "cluster-enabled yes", f"cluster-port {bus}", "requirepass secret")
    nodes = [site.redis_client(port, "secret") for port in ports]
    for node, slots in zip(nodes, SLOTS, strict=True):
        node.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
        for port, bus in zip(ports, buses, strict=True):
            node.execute_command("CLUSTER MEET", HOST, port, bus)
    wait_for(lambda: all(node.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
    return f"redis+cluster://:secret@{addresses([*site.ports(1), ports[0]])}", nodes


def port_of(client):
    return client.get_connection_kwargs()["port"]


async def burst(url):
    """More commands at once than redis-py's pools allow by themselves."""
    async with open_redis(url) as redis:
        assert await asyncio.gather(*(redis.get("absent") for _ in range(128))) == [None] * 128


async def test_a_worker_follows_the_sentinels_to_a_new_master(site):
    url, master, replica, sentinel = sentinel_group(site)
    site.broker(url)
    await burst(url)
    async with site.pair() as (planner, coder):
        await agree(planner, coder)
        await eventually(lambda: sentinel.sentinel_slaves("main"))
        master.kill()
        # The replica itself drops its clients when it is promoted.
        await eventually(lambda: sentinel.sentinel_master("main")["port"] == port_of(replica))
        grant = await agree(planner, coder)
    assert replica.keys(f"*{grant.id}")


async def test_all_that_uses_redis_works_on_a_cluster(site):
    url, nodes = cluster(site)
    site.broker(url)
    await burst(url)
    async with site.pair() as (planner, coder):
        await planner.revoke((await agree(planner, coder)).id)
        found = await planner.find(needing(planner, "read_file", "search", "bash"))
        assert [each.provider for each in found] == [coder.name]
        proposal = await planner.query(coder.name, needing(planner))
        assert (await proposal.bind()).decision.outcome == "agreed"
    keys = [node.keys() for node in nodes]
    assert all(keys)
    kinds = {key.split(b":")[2].decode() for held in keys for key in held}
    assert kinds >= {"allowance", "decision", "grant", "handshake", "offering", "presence"}
    assert not any("errorstat_CROSSSLOT" in node.info("errorstats") for node in nodes)


@pytest.mark.parametrize(
    "form", ["sentinel://:hid,den@{}/m?sentinel_password=hid", "cluster://:hid@{}"]
)
async def test_an_absent_group_is_unavailable_and_its_passwords_are_not_shown(site, form):
    address = addresses(site.ports(1))
    with pytest.raises(Unavailable, match=f"cannot use Redis at redis.*//{address}") as refusal:
        async with open_redis("redis+" + form.format(address)):
            pass
    assert "hid" not in str(refusal.value)
    assert "redis.asyncio" not in str(refusal.value)


def test_a_url_names_the_servers_and_each_login():
    url = "rediss+sentinel://me:p%2F@a,[::1]:7/main/2?ssl_ca_certs=/ca.pem&sentinel_password=s"
    hosts, master, options, sentinel_options = read_group(url)
    tls = {"ssl": True, "ssl_ca_certs": "/ca.pem"}
    assert (hosts, master) == ([("a", 26379), ("::1", 7)], "main")
    assert options == tls | {"username": "me", "password": "p/", "db": 2}
    assert sentinel_options == tls | {"username": None, "password": "s"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis+sentinel://a:26379", "/MASTER"),
        ("redis+sentinel://a,,b/main", "/MASTER"),
        ("redis+cluster://a/1", "such as redis\\+cluster"),
        ("redis+cluster://a:70000", "such as redis\\+cluster"),
        ("redis+cluster://a?ssl_ca_certs=ca.pem", "unknown option"),
        ("redis+ring://a", "such as redis://"),
    ],
)
def test_a_bad_url_is_refused_with_the_right_form(url, cause):
    with pytest.raises(InvalidInput, match=cause):
        check_redis_url(url)
