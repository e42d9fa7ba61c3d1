"""Connecting to Redis Sentinel and Redis Cluster. `tests/faults` runs the broker on both."""

import asyncio

import pytest

from capneg import InvalidInput
from capneg_ops.bench.servers import redis_cluster
from capneg_workers import check_redis_url
from capneg_workers.store.redis import open_redis, read_topology
from tests.deployment.redis_groups import sentinel_group


@pytest.mark.parametrize("group", [sentinel_group, redis_cluster])
async def test_more_commands_at_once_than_redis_pys_pools_allow_by_themselves(site, group):
    async with open_redis(group(site)[0]) as redis:
        assert await asyncio.gather(*(redis.get("absent") for _ in range(128))) == [None] * 128


def test_a_url_names_the_servers_and_each_login():
    url = "rediss+sentinel://me:p%2F@a,[::1]:7/main/2?ssl_ca_certs=/ca.pem&sentinel_password=s"
    hosts, master, options, sentinel_options = read_topology(url)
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
