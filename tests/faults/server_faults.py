"""Workers, Redis, NATS and replicas fail."""

import asyncio
import signal
import sys
import time
from functools import partial

from capneg_workers import History
from capneg_workers.store.layout import DECISIONS, REVOCATIONS
from tests.deployment.redis_groups import port_of
from tests.deployment.servers import holds
from tests.faults import replica
from tests.faults.rig import CLUSTERS, PLAIN, SENTINEL
from tests.faults.trial import Fault, no_error
from tests.support.processes import background, frozen
from tests.support.waiting import eventually, until

_NEXT_SEGMENT_SECONDS = 6
"""Another fault may keep the archiver from writing one."""


async def end_worker(number, status, rig, load):
    worker = rig.process(port := load.rng.choice(rig.workers))
    worker.send_signal(number)
    await load.resume()
    await load.hold()
    await eventually(lambda: worker.poll() is not None)
    assert worker.returncode == status
    await rig.restart(port)


async def freeze_worker(rig, load):
    """It stays frozen until the calls that it holds have ended, and then answers them late.

    A trap of NATS: a killed or frozen subscriber's share is never delivered again. The caller sends
    copies and retries, and still gets one grant.
    """
    with frozen(rig.process(load.rng.choice(rig.workers)).pid):
        await load.resume()
        await load.hold()
        held = list(load.history.calls)
        await eventually(lambda: all(call.ended for call in held))


async def kill_redis(rig, load):
    rig.kill(rig.redis)
    await load.failure("redis_unavailable")
    await load.hold()
    await rig.restart(rig.redis)
    await load.resume()


async def freeze_redis(rig, load):
    with frozen(rig.process(rig.redis).pid):
        await load.failure("redis_unavailable")
        await load.hold()
    await load.resume()


async def empty_redis(rig, load):
    rig.site.redis_client(rig.redis).flushall()
    await load.resume()
    await load.hold()


async def fill_redis(rig, load):
    """With no eviction, which is the harder case: every write that needs memory is refused."""
    redis = rig.site.redis_client(rig.redis)
    redis.config_resetstat()
    redis.config_set("maxmemory", 1)
    try:
        await eventually(lambda: "errorstat_OOM" in redis.info("errorstats"))
        await load.hold()
    finally:
        redis.config_set("maxmemory", 0)
    await load.resume()


async def fail_over(rig, load):
    """It leaves no replica, so a rig serves for one failover."""
    await eventually(lambda: rig.sentinel.sentinel_slaves("main"))
    rig.kill(rig.redis)
    # The replica itself drops its clients when it is promoted.
    await eventually(lambda: rig.sentinel.sentinel_master("main")["port"] == port_of(rig.replica))
    await load.resume()
    await load.hold()
    assert rig.replica.keys(f"*{(await load.negotiate()).grant.id}")


async def use_redis_cluster(rig, load):
    await load.resume()
    await load.hold()
    # Names and digests hash alike, so each node soon has its part of one provider's decisions.
    pattern = f"*:decision:*:{load.provider.name}:*"
    await eventually(lambda: all(node.keys(pattern) for node in rig.redis_nodes))


async def kill_redis_node(rig, load):
    rig.kill(port := port_of(load.rng.choice(rig.redis_nodes)))
    await load.failure("redis_unavailable")
    await load.hold()
    await rig.restart(port)

    def is_whole():
        return all(node.cluster("INFO")["cluster_state"] == "ok" for node in rig.redis_nodes)

    await eventually(lambda: holds(is_whole))
    await load.resume()


async def restart_nats(number, rig, load):
    server = rig.process(port := rig.nats[0])
    server.send_signal(number)
    await eventually(lambda: server.poll() is not None)
    await load.failure("bus_unavailable")
    await load.hold()
    await rig.restart(port)
    await load.resume()


async def kill_nats_node(rig, load):
    """The leader of a stream. Service must resume without it, and go on as it comes back."""
    stream = load.rng.choice([DECISIONS, REVOCATIONS])

    async def leader_if_whole(store):
        with store.reaching():
            cluster = (await store.jetstream.stream_info(stream)).cluster
        assert cluster.replicas or not cluster.leader, f"{cluster.leader} leads {stream} alone"
        is_whole = sum(each.current for each in cluster.replicas or ()) == len(rig.nats) - 1
        return is_whole and cluster.leader

    port = int((await until(lambda: rig.on_store(leader_if_whole))).removeprefix("n"))
    await load.burst()
    rig.kill(port)
    await load.resume()
    await load.hold()
    await rig.on_store(read_whole_audit)
    await rig.restart(port)
    await until(lambda: rig.on_store(leader_if_whole))
    await load.hold()


async def read_whole_audit(store):
    """Often enough that NATS tries to serve a read from the node that is down."""
    log = History(store).log(DECISIONS)
    places = await log.extent()
    for _ in range(4):
        assert [entry.sequence async for entry in log.within(places)] == list(places)


async def refuse_writes(streams, rig, load):
    """A trap of JetStream: a stream refuses a plain publication silently, and `publish_async` never
    reports a refusal (https://github.com/nats-io/nats.py/issues/985). capneg awaits each
    acknowledgement, for a bounded time."""
    async with rig.stack.store() as store:
        configs = [(await store.jetstream.stream_info(name)).config for name in streams]
        try:
            for config in configs:
                # A cap on their number would drop the records that arrive while it is being set.
                await store.jetstream.update_stream(config.evolve(max_msg_size=1))
            since = time.monotonic()
            await load.failure("store_unavailable")
            await load.hold()
            assert not [call for call in load.history.granted if call.began > since]
        finally:
            for config in configs:
                await store.jetstream.update_stream(config)
    await load.resume()


async def kill_archiver(rig, load):
    """Just as it has written a file, which is in the midst of its steps."""
    archive = rig.stack.folder / "archive"

    def kill_at_next_file():
        known, deadline = set(archive.glob("*.gz")), time.monotonic() + _NEXT_SEGMENT_SECONDS
        while set(archive.glob("*.gz")) <= known and time.monotonic() < deadline:
            time.sleep(0.002)
        rig.archiver.kill()
        rig.archiver.wait()

    await asyncio.to_thread(kill_at_next_file)
    await load.hold()
    await rig.start_archiver()
    await load.resume()


async def kill_replica(rig, load):
    """A third one, in a process of its own, and in the midst of a stream."""
    history, name = load.history, "doomed"
    history.replicas[name] = history.replicas["patient"]
    words = [sys.executable, "-P", replica.__file__, rig.stack.creds(load.provider.name)]
    words += [rig.url_for("provider"), name, load.calling.journal, history.replicas[name]]

    async def streams_there():
        call = await load.calling.start_stream()
        return call.values and call.values[0].replica == name and not call.ended and call

    with background(words, rig.folder / "replica.log") as process:
        struck = await until(streams_there)
        process.kill()
    history.killed_replicas.add(name)
    await load.resume()
    await load.hold()
    await eventually(lambda: struck.ended)
    assert struck.error, "the stream went on without its replica"


_of_worker, _of_redis, _of_nats, _of_archiver = (
    partial(Fault, part=part, is_sudden=True, spares_calls=part != "nats")
    for part in ("worker", "redis", "nats", "archiver")
)

SERVER_FAULTS = [
    _of_worker(
        "worker-killed",
        "A worker gets SIGKILL",
        PLAIN,
        partial(end_worker, signal.SIGKILL, -signal.SIGKILL),
        no_error,
    ),
    _of_worker("worker-frozen", "A worker gets SIGSTOP", PLAIN, freeze_worker, no_error),
    _of_worker(
        "worker-stopped",
        "A worker gets SIGTERM",
        PLAIN,
        partial(end_worker, signal.SIGTERM, 0),
        no_error,
    ),
    _of_redis("redis-killed", "Redis is killed", PLAIN, kill_redis),
    _of_redis("redis-frozen", "Redis is frozen", PLAIN, freeze_redis),
    _of_redis("redis-emptied", "Redis is emptied", PLAIN, empty_redis, no_error),
    _of_redis("redis-full", "Redis is full", PLAIN, fill_redis),
    Fault("redis-failover", "Sentinel replaces a killed master", SENTINEL, fail_over),
    Fault("nats-node-killed", "One of three NATS nodes is killed", CLUSTERS, kill_nats_node),
    Fault("redis-cluster", "Redis Cluster, with no fault", CLUSTERS, use_redis_cluster, no_error),
    Fault("redis-node-killed", "One of three Redis nodes is killed", CLUSTERS, kill_redis_node),
    _of_nats(
        "nats-stopped", "NATS restarts after SIGTERM", PLAIN, partial(restart_nats, signal.SIGTERM)
    ),
    _of_nats(
        "nats-killed", "NATS restarts after SIGKILL", PLAIN, partial(restart_nats, signal.SIGKILL)
    ),
    Fault(
        "audit-refuses",
        "JetStream refuses audit records",
        PLAIN,
        partial(refuse_writes, [DECISIONS]),
        part="nats",
    ),
    Fault(
        "store-refuses",
        "JetStream refuses revocations too",
        PLAIN,
        partial(refuse_writes, [DECISIONS, REVOCATIONS]),
        part="nats",
    ),
    _of_archiver("archiver-killed", "The archiver is killed", PLAIN, kill_archiver, no_error),
    Fault("replica-killed", "A replica gets SIGKILL", PLAIN, kill_replica, no_error, "replica"),
]
