"""How the load spreads over three NATS nodes and three Redis shards, and a projection from that."""

import asyncio
import contextlib
import itertools
import math
import secrets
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
from capneg_ops.archive import cleanup
from capneg_ops.bench.harness import (
    CAPNEG,
    PATIENCE_SECONDS,
    Measurement,
    Target,
    Testbed,
    empty_testbed,
    show_step,
)
from capneg_ops.bench.load import IN_FLIGHT, CpuMeter, Round, Series, closed_loop, sleep_until
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.servers import Servers, addresses, nats_cluster, redis_cluster
from capneg_ops.bench.workload import Workload, agent_names
from capneg_ops.controller.leaders import next_to_step_down
from capneg_ops.jetstream import on_stream
from capneg_ops.stack.network import LOOPBACK
from capneg_schemas.documents import Policy, convert
from capneg_schemas.errors import Unavailable
from capneg_workers import (
    CONFIG,
    DECISIONS,
    DOCUMENTS,
    SWEEPERS,
    Ledger,
    Registry,
    Store,
    StreamReader,
    in_partition,
    stream_of,
)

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


class Costs(NamedTuple):
    """Of the parts that cannot be multiplied. CPU times are in microseconds."""

    leading: float
    """The busiest node's time for a negotiation, while one stream takes every record."""
    documents: float
    """The busiest node's time for the documents of a new request."""
    live_seconds: float
    """For how long a negotiation leaves a grant, on average."""
    sweeping: float
    """A worker's time to check a live grant against a new policy."""
    moving: float
    """The archiver's time to move a record, and to carry it if its grant is live."""
    carrying: float
    """The busiest node's time for the same."""
    clearing: float
    """The archiver's time to see whether a carried grant has expired."""
    naming: float
    """The archiver's time to see which documents a carried grant needs."""


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    seconds, agents = (0.5, 4) if quick else (4, IN_FLIGHT)
    providers, rows = agent_names("coder", agents), []
    async with _running_clusters(workload) as (testbed, store, shards):
        for name in providers:
            await testbed.provide(workload.descriptor(name))
        async with requesting(testbed, workload, agents, providers) as client:
            busy = partial(client.call, Requesters.keep_busy, seconds)
            show_step("one partition")
            await (whole := Series(testbed.pids, busy)).add_round()
            show_step("a change of policy")
            sweep = await _sweep_costs(testbed, store, workload)
            show_step(f"waiting for {_NODES} partitions to apply, and their leaders to spread")
            await sleep_until(await set_partitions(store, _NODES) / 1000, time.time)
            await _wait_for_leaders(store)
            for case, asked in ((f"{agents} providers", agents), ("one provider", 1)):
                show_step(case)
                await client.call(Requesters.turn_to, providers[:asked])
                spread = await _spread(testbed, store, shards, busy)
                rows += [
                    _busiest(f"partition's records, {case}", spread.records),
                    _busiest(f"leader's records, {case}", spread.led),
                    _busiest(f"Redis shard's commands, {case}", spread.shards),
                ]
            new = partial(client.call, Requesters.keep_busy, seconds / 4, alone=True, new=True)
            documents = await _document_micros(testbed, store, new, seconds)
        archiving = await _archiving_micros(testbed, store)
        costs = Costs(_busiest_node(testbed, whole), documents, *sweep, *archiving)
        return [*rows, *project(spread, costs)]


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
        (port,) = servers.ports(1)
        flags = ("--dir", ".", "--policy", "policy.json", "--listen", f"{LOOPBACK}:{port}")
        await testbed.start("controller", *CAPNEG, "controller", *flags, port=port)
        yield testbed, store, shards


async def _wait_for_leaders(store: Store) -> None:
    """If they stay uneven, the rows show it."""
    calm, deadline = 0, time.monotonic() + PATIENCE_SECONDS
    while calm < 3 and time.monotonic() < deadline:
        await asyncio.sleep(0.5)
        try:
            calm = 0 if await next_to_step_down(store) else calm + 1
        except Unavailable:
            calm = 0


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


async def _sweep_costs(testbed: Testbed, store: Store, workload: Workload) -> tuple[float, float]:
    """`live_seconds` and `sweeping`. The new policy lets a provider have the projected rate."""
    ledger, meter = Ledger(store), CpuMeter(testbed.pids)
    lifetimes = [record.lifetime async for _, record in ledger.live_grants()]
    async with meter:
        rule = {"name": "popular", "provider_rate_limit": {"per_second": 2 * RATE}}
        policy = convert({"rules": [*workload.policy["rules"], rule]}, Policy, "policy")
        await Registry(store).set_policy(policy)
        while True:
            await asyncio.sleep(0.5)
            queue = await store.jetstream.consumer_info(stream_of(CONFIG), SWEEPERS)
            if not (queue.num_pending or queue.num_ack_pending):
                break
    sweeping = max(us for name, us in meter.micros_each(len(lifetimes)).items() if "worker" in name)
    return sum(lifetimes) / (await ledger.ends())[0], sweeping


async def _document_micros(
    testbed: Testbed, store: Store, new: Callable[[], Awaitable[Round]], seconds: float
) -> float:
    """Count the documents of new requests. Then write the last of them alone, under new keys."""
    show_step("new requests")
    bucket = StreamReader(store, stream_of(DOCUMENTS))
    before, count = await bucket.last_sequence(), len((await new()).latencies)
    written = range(before + 1, await bucket.last_sequence() + 1)
    samples = itertools.cycle([entry.data async for entry in bucket.within(written[-IN_FLIGHT:])])

    async def write() -> None:
        await store.append(f"$KV.{DOCUMENTS}.sha256.{secrets.token_hex()}", next(samples), "")

    await (writes := Series(testbed.pids, partial(closed_loop, write, 256, seconds))).add_round()
    return _busiest_node(testbed, writes) * len(written) / count


async def _archiving_micros(testbed: Testbed, store: Store) -> tuple[float, float, float, float]:
    """From `moving` on. The archiver starts on a stream that is a quarter full."""
    show_step("archiving")
    stream, meter = _STREAMS[0], CpuMeter(testbed.pids)
    info = await on_stream(store, "INFO", stream)
    async with meter, asyncio.timeout(2 * PATIENCE_SECONDS):
        smaller = info["config"] | {"max_bytes": 3 * info["state"]["bytes"]}
        await on_stream(store, "UPDATE", stream, smaller)
        moved = 0
        while not moved:
            await asyncio.sleep(0.2)
            state = (await store.jetstream.stream_info(stream)).state
            moved = state.first_seq - info["state"]["first_seq"]
    micros, ledger = meter.micros_each(moved), Ledger(store)
    carried = len(await ledger.carried(0).extent())

    async def each_carried(work: Awaitable[object]) -> float:
        began = time.process_time()
        await work
        return 1e6 * (time.process_time() - began) / carried

    return (
        micros["archiver"],
        max(us for name, us in micros.items() if "nats" in name),
        await each_carried(cleanup.free_carried(store, ledger, 0, time.time())),
        await each_carried(cleanup.needed_documents(store, ledger)),
    )


def _busiest_node(testbed: Testbed, series: Series) -> float:
    return max(series.cpu_micros(name) for name in testbed.pids if "nats" in name)


def _busiest(what: str, counts: Counter[str]) -> Measurement:
    shares = {f"{name}_percent": 100 * count / counts.total() for name, count in counts.items()}
    even = "an even share", 100 / _NODES, Target("at most", 1.2)
    return Measurement(f"the busiest {what}", "%", max(shares.values()), *even, shares)


def project(spread: Spread, costs: Costs) -> list[Measurement]:
    """What 100,000 a second would take, if each cost what it did, and all went to one provider.

    A key is charged Redis's time by its share of the commands. Every live grant counts as carried.
    """
    key, commands = spread.keys.most_common(1)[0]
    share = _NODES * max(spread.records.values()) / spread.records.total() / _MOST_PARTITIONS
    # Each pass reads a grant while it lives, and the one that purges it reads it twice.
    clearing = costs.clearing * (costs.live_seconds / cleanup.EVERY_SECONDS + 2)
    pooled = {"workers": spread.worker, "NATS cores": spread.nats + _NODES * costs.carrying}
    pooled |= {"Redis shards": spread.redis, "archivers": costs.moving + clearing}
    single = {
        f"the busiest leader, of {_MOST_PARTITIONS} partitions": costs.leading * share,
        "the leader of its carried grants": costs.carrying * share,
        "the archiver that moves it": costs.moving * share,
        "the archiver that clears its carried grants": clearing * share,
        f"the busiest key, {key}": spread.redis * commands / spread.keys.total(),
        "the documents' leader, if every request is new": costs.documents,
    }
    passes = {
        "one worker's sweep after a change of policy": costs.sweeping,
        "each new worker's check of instances, at most": costs.sweeping,
        "one archiver's pass to free documents": costs.naming,
    }
    rows, live = [], RATE * costs.live_seconds

    def add(what: str, unit: str, value: float, target: Target | None, **details: float) -> None:
        name = f"projected for {RATE:,} a second: {what}"
        rows.append(Measurement(name, unit, value, target=target, details=details))

    for what, micros in pooled.items():
        add(what, what.split()[-1], math.ceil(RATE * micros / 1e6 / _LOAD), None, cpu_us=micros)
    for what, micros in single.items():
        add(what, "cores", RATE * micros / 1e6, Target("at most", _LOAD))
    for what, micros in passes.items():
        add(what, "s", live * micros / 1e6, None, cpu_us=micros, live_grants_count=live)
    return rows
