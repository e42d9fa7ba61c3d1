"""How the load spreads over three NATS nodes and three Redis shards, and a projection from that."""

import asyncio
import contextlib
import math
import subprocess
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, Final, NamedTuple

from redis.asyncio import Redis

from capneg._environment import child_environment
from capneg._tasks import end
from capneg_ops.admin.partitions import set_partitions
from capneg_ops.admin.replicas import set_replicas
from capneg_ops.bench.harness import (
    CAPNEG,
    PATIENCE_SECONDS,
    Measurement,
    Target,
    Testbed,
    empty_testbed,
    show_step,
)
from capneg_ops.bench.load import IN_FLIGHT, CpuMeter, Round, Series, sleep_until
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.servers import Servers, addresses, nats_cluster, redis_cluster
from capneg_ops.bench.workload import Workload, agent_names
from capneg_ops.jetstream import on_stream
from capneg_ops.stack.network import LOOPBACK
from capneg_workers import DECISIONS, Store, in_partition

RATE: Final = 100_000

_NODES: Final = 3
_WORKERS: Final = 2
_STREAMS: Final = [in_partition(DECISIONS, number) for number in range(_NODES)]
_MOST_PARTITIONS: Final = 64
_LOAD: Final = 0.7
"""The part of a core that each process is planned to use."""


class Spread(NamedTuple):
    """Of some rounds. CPU times are in microseconds for one negotiation."""

    worker: float
    nats: float
    redis: float
    records: Counter[str]
    """By partition."""
    led: Counter[str]
    """The records by the node that leads their partition."""
    shards: Counter[str]
    """Redis's commands that name a key, by shard."""
    keys: Counter[str]
    """The same, by key."""


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    seconds, agents = (0.5, 4) if quick else (6, IN_FLIGHT)
    providers, rows = agent_names("coder", agents), []
    async with _running_clusters(workload) as (testbed, store, shards):
        for name in providers:
            await testbed.provide(workload.descriptor(name))
        async with requesting(testbed, workload, agents, providers) as client:
            busy = partial(client.call, Requesters.keep_busy, seconds)
            show_step("one partition")
            await (whole := Series(testbed.pids, busy)).add_round()
            leading = max(whole.cpu_micros(name) for name in testbed.pids if "nats" in name)
            show_step(f"waiting for {_NODES} partitions to apply")
            await sleep_until(await set_partitions(store, _NODES) / 1000, time.time)
            for case, asked in ((f"{agents} providers", agents), ("one provider", 1)):
                show_step(case)
                await client.call(Requesters.turn_to, providers[:asked])
                spread = await _spread(testbed, store, shards, busy)
                rows += [
                    _busiest(f"partition's records, {case}", spread.records),
                    _busiest(f"leader's records, {case}", spread.led),
                    _busiest(f"Redis shard's commands, {case}", spread.shards),
                ]
        return [*rows, *project(spread, leading, await _archiving_micros(testbed, store))]


@contextlib.asynccontextmanager
async def _running_clusters(workload: Workload) -> AsyncIterator[tuple[Testbed, Store, list[Any]]]:
    """As an operator runs them after `capneg setup`, with every stream on all three nodes."""
    show_step("starting the clusters")
    async with empty_testbed(workload.policy) as testbed:
        servers = testbed.exits.enter_context(Servers(testbed.folder.path))
        ports, (redis_url, shards) = servers.ports(_NODES), redis_cluster(servers)
        urls = ("--nats-url", addresses(ports, "nats://"), "--redis-url", redis_url)
        setup = [*CAPNEG, "setup", "--dir", str(testbed.folder.path), *urls]
        await asyncio.to_thread(subprocess.check_output, setup, env=child_environment())
        nats_cluster(servers, ports, accounts=testbed.folder.nats_accounts.name)
        for port, process in servers.processes.items():
            testbed.pids[f"{'nats' if port in ports else 'redis'}-{port}"] = process.pid
        store = await testbed.exits.enter_async_context(testbed.store())
        await set_replicas(store, _NODES)
        for port in servers.ports(_WORKERS):
            flags = ("--dir", ".", "--policy", "policy.json", "--http", f"{LOOPBACK}:{port}")
            await testbed.start(f"worker-{port}", *CAPNEG, "worker", *flags, port=port)
        await testbed.start("archiver", *CAPNEG, "archiver", "--dir", ".")
        yield testbed, store, shards


async def _spread(
    testbed: Testbed, store: Store, shards: list[Any], busy: Callable[[], Awaitable[Round]]
) -> Spread:
    """One round for the CPU times, and one in which Redis reports each command, at some cost."""
    before = [await store.jetstream.stream_info(name) for name in _STREAMS]
    await (series := Series(testbed.pids, busy)).add_round()
    costs = map(series.cpu_micros, ("worker", "nats", "redis"))
    spread = Spread(next(costs), next(costs), next(costs), *(Counter() for _ in range(4)))
    for name, earlier in zip(_STREAMS, before, strict=True):
        now = await store.jetstream.stream_info(name)
        spread.records[name] = now.state.last_seq - earlier.state.last_seq
        spread.led[str(now.cluster and now.cluster.leader)] += spread.records[name]

    async def count_commands(host: str, port: int, password: str, **_: object) -> None:
        async with Redis(host=host, port=port, password=password) as shard, shard.monitor() as seen:
            async for each in seen.listen():
                # A script's own commands are reported too, and name one key each.
                key = [*each["command"].split(" ", 2), ""][1]
                if key.startswith("capneg:"):
                    spread.shards[f"shard-{port}"] += 1
                    spread.keys[key] += 1

    counting = [asyncio.create_task(count_commands(**s.get_connection_kwargs())) for s in shards]
    try:
        await busy()
        for task in filter(asyncio.Task.done, counting):
            task.result()
    finally:
        await end(*counting)
    return spread


async def _archiving_micros(testbed: Testbed, store: Store) -> float:
    """The archiver's CPU time to move one record. It starts on a stream that is a quarter full."""
    show_step("archiving")
    stream, meter = _STREAMS[0], CpuMeter({"archiver": testbed.pids["archiver"]})
    info = await on_stream(store, "INFO", stream)
    async with meter, asyncio.timeout(2 * PATIENCE_SECONDS):
        smaller = info["config"] | {"max_bytes": 3 * info["state"]["bytes"]}
        await on_stream(store, "UPDATE", stream, smaller)
        moved = 0
        while not moved:
            await asyncio.sleep(0.2)
            state = (await store.jetstream.stream_info(stream)).state
            moved = state.first_seq - info["state"]["first_seq"]
    return meter.micros_each(moved)["archiver"]


def _busiest(what: str, counts: Counter[str]) -> Measurement:
    shares = {f"{name}_percent": 100 * count / counts.total() for name, count in counts.items()}
    even = "an even share", 100 / _NODES, Target("at most", 1.2)
    return Measurement(f"the busiest {what}", "%", max(shares.values()), *even, shares)


def project(spread: Spread, leading: float, archiving: float) -> list[Measurement]:
    """What 100,000 a second would take, if each cost what it did, and all went to one provider.

    `leading` is the busiest node's time for a negotiation while one stream took every record. A key
    is charged Redis's time by its share of the commands.
    """
    key, commands = spread.keys.most_common(1)[0]
    share = _NODES * max(spread.records.values()) / spread.records.total() / _MOST_PARTITIONS
    pooled = {"workers": spread.worker, "NATS cores": spread.nats, "Redis shards": spread.redis}
    pooled["archivers"] = archiving
    single = {
        f"the busiest leader, of {_MOST_PARTITIONS} partitions": leading * share,
        f"the busiest key, {key}": spread.redis * commands / spread.keys.total(),
        "the archiver that moves the busiest partition": archiving * share,
    }
    rows, prefix = [], f"projected for {RATE:,} a second: "
    for what, micros in pooled.items():
        needed = math.ceil(RATE * micros / 1e6 / _LOAD)
        rows.append(
            Measurement(prefix + what, what.split()[-1], needed, details={"cpu_us": micros})
        )
    for what, micros in single.items():
        cores = RATE * micros / 1e6
        rows.append(Measurement(prefix + what, "cores", cores, target=Target("at most", _LOAD)))
    return rows
