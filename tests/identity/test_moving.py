"""A connection moves to a renewed JWT, also from one server of a cluster to another."""

import asyncio
import contextlib
import itertools
import time

import pytest
from msgspec.structs import replace

from capneg import Unavailable
from capneg._nats import Bus
from capneg_ops.admin import nats_auth
from capneg_ops.stack.network import free_ports
from capneg_ops.stack.servers import find_programs
from tests.support.processes import background
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.environment


@pytest.fixture
def cluster(stack, tmp_path):
    """The URLs of two servers that trust the stack's users."""
    ports, routes = free_ports(2), free_ports(2)
    accounts = (stack.folder / "nats-accounts.conf").read_text()
    with contextlib.ExitStack() as running:
        for port, own, other in zip(ports, routes, routes[::-1], strict=True):
            peers = f'listen: "127.0.0.1:{own}", routes: ["nats://127.0.0.1:{other}"]'
            config = tmp_path / f"{port}.conf"
            own_accounts = accounts.replace("nats-accounts", str(tmp_path / str(port)))
            config.write_text(
                f'listen: "127.0.0.1:{port}"\ncluster {{name: c, {peers}}}\n{own_accounts}'
            )
            server = [find_programs()[0], "--config", config]
            running.enter_context(background(server, config.with_suffix(".log")))
        yield [f"nats://127.0.0.1:{port}" for port in ports]


async def test_nothing_is_lost_or_reordered_in_either_direction(stack, cluster):
    root, ends = stack.operator, itertools.count(int(time.time()) + 600)
    user = nats_auth.public_key(seed := nats_auth.new_seed("user"))

    def access_at(url):
        jwt = nats_auth.user_jwt(root, "mover", user, {}, next(ends))
        return replace(root.store, url=url, jwt=jwt, seed=seed)

    async def opened(bus, url, **options):
        with contextlib.suppress(Unavailable):
            await bus.open(access_at(url), name="test", inbox="inbox", **options)
        return bus.is_connected

    async def note(message):
        heard[message.subject].setdefault(int(message.data))

    async def send(count):
        for number in count:
            await moving.publish("up", b"%d" % number)
            await fixed.publish("down", b"%d" % number)
            await asyncio.sleep(0)

    async def is_routed():
        await send([0])
        return all(heard.values())

    moving, fixed, latest, heard = Bus(), Bus(), access_at(cluster[0]), {"up": {}, "down": {}}
    try:
        await until(lambda: opened(fixed, cluster[1]))
        await until(lambda: opened(moving, cluster[0], latest=lambda: latest))
        await fixed.subscribe("up", cb=note)
        await moving.subscribe("down", cb=note)
        await until(is_routed)
        numbers = itertools.count(1)
        for url in cluster[::-1] * 3:
            latest = access_at(url)
            async with asyncio.timeout(30):
                while moving._presented != latest.jwt:
                    await send(itertools.islice(numbers, 10))
                    await asyncio.sleep(0.001)
        await send([last := next(numbers)])
        await eventually(lambda: all(last in each for each in heard.values()))
        assert list(heard["up"]) == list(heard["down"]) == list(range(last + 1))
        assert moving.stats["reconnects"] == 0
    finally:
        await asyncio.gather(moving.shut(), fixed.shut())
