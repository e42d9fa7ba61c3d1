"""A controller spreads the partitions' leaders over a cluster."""

import contextlib
import itertools

import pytest

from capneg._tasks import depending_on
from capneg_ops.admin.partitions import set_partitions
from capneg_ops.admin.replicas import set_replicas
from capneg_ops.bench.servers import addresses, nats_cluster
from capneg_ops.controller import leaders
from capneg_ops.jetstream import on_stream
from capneg_schemas.errors import Unavailable
from capneg_workers import DECISIONS, GRANTS, in_partition
from tests.deployment.servers import HOST, stop
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("led_by", "follower", "expected"),
    [
        ("abc", {}, None),
        ("abca", {}, None),
        ("baa", {}, "1"),
        ("bbaaa", {}, "2"),
        ("aaa", {"current": False}, None),
        ("aaa", {"offline": True}, None),
        (["a", "a", ""], {}, None),
    ],
)
def test_a_leader_steps_down_only_where_that_can_help(led_by, follower, expected):
    groups = {
        str(number): {
            "leader": leader,
            "replicas": [{"name": n, "current": True} | follower for n in "abc" if n != leader],
        }
        for number, leader in enumerate(led_by)
    }
    assert leaders.most_crowded(groups) == expected


def test_streams_with_no_replicas_stay():
    assert leaders.most_crowded({"0": {}, "1": {}}) is None
    assert leaders.most_crowded({"0": {"leader": "a"}, "1": {"leader": "a"}}) is None


async def test_leaders_spread_when_partitions_are_made_and_after_a_restart(site, monkeypatch):
    monkeypatch.setattr(leaders, "_LOOK_SECONDS", 0.2)
    ports = site.ports(3)
    # The test's own connection is to a server that stays.
    site.set_up(addresses(ports[:1], "nats://"), f"redis://{HOST}:1")
    nats_cluster(site, ports)
    async with site.stack.store() as store:

        async def are_led_by(nodes):
            with contextlib.suppress(Unavailable):
                found = set()
                for first, number in itertools.product((DECISIONS, GRANTS), range(3)):
                    info = await on_stream(store, "INFO", in_partition(first, number))
                    found.add((first, info["cluster"].get("leader")))
                return found == set(itertools.product((DECISIONS, GRANTS), nodes))

        names = [f"n{port}" for port in ports]
        await set_replicas(store, 3)
        async with depending_on(leaders.keep_leaders_spread(store)):
            await set_partitions(store, 3)
            await until(lambda: are_led_by(names), 90)
            stop(away := site.processes[ports[2]])
            await until(lambda: are_led_by(names[:2]), 90)
            site.start(ports[2], *away.args)
            await until(lambda: are_led_by(names), 90)
