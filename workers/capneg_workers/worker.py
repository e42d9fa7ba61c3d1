"""A worker's life: connect, serve a share of the queue, and finish the work in hand."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Final

import nats.errors
from redis.asyncio import Redis

from capneg._bus import Bus
from capneg._tasks import end
from capneg_schemas import subjects
from capneg_schemas.canonical import encode
from capneg_schemas.credentials import BusAccess, WorkerCredentials
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.policy import Policy
from capneg_schemas.signing import jwks
from capneg_workers.assembly import assemble
from capneg_workers.figures import publishing_figures
from capneg_workers.health import PROBE_INBOX, Health
from capneg_workers.heartbeat_monitor import HeartbeatMonitor
from capneg_workers.intake import APART, Intake
from capneg_workers.json_logs import JsonLog
from capneg_workers.keyring import Keyring
from capneg_workers.leases import LEASE_SECONDS
from capneg_workers.otlp import open_telemetry
from capneg_workers.redis_link import KEY_PREFIX, open_redis, protect, reaching_redis
from capneg_workers.registry import Registry
from capneg_workers.store import DECISIONS, Store, open_store
from capneg_workers.telemetry import Telemetry
from capneg_workers.terms import DRAIN_SECONDS, METRICS_PATH, ensure_policy
from capneg_workers.web import WebServer

_GAUGE_SECONDS: Final = 5

_log = logging.getLogger("capneg.worker")


@dataclass(frozen=True)
class Settings:
    credentials: WorkerCredentials
    reread: Callable[[], WorkerCredentials]
    """For the key that a rotation has added."""
    policy: Policy | None
    """Stored if the store has none."""
    concurrency: int
    backlog: int
    http_host: str
    http_port: int
    log: JsonLog


async def run_worker(settings: Settings, stop: asyncio.Event) -> None:
    """Serve until `stop` is set. Raises Unavailable if NATS closes a connection for good."""
    credentials = settings.credentials
    keyring = Keyring(credentials, settings.reread)
    async with contextlib.AsyncExitStack() as stack:
        telemetry, tracing = await stack.enter_async_context(open_telemetry())
        web = WebServer(
            settings.http_host,
            settings.http_port,
            telemetry.registry,
            lambda: encode(jwks(*keyring.public)),
        )
        stack.callback(web.stop)
        store = await stack.enter_async_context(
            open_store(credentials.store, "capneg-store", may_upgrade=False)
        )
        if not store.files_decisions:
            _log.warning(
                "agents get no events for decisions until the store is upgraded: "
                "run `capneg agents`, then restart this worker"
            )
        await keyring.refresh(store)
        await ensure_policy(Registry(store), settings.policy)
        redis = await stack.enter_async_context(open_redis(credentials.redis_url))
        redis_breaker = protect(redis)
        telemetry.breakers = {"redis": redis_breaker, "jetstream": store.breaker}
        buses = [
            await stack.enter_async_context(_connected(credentials.bus, name, telemetry))
            for name in (*(f"capneg-worker-{purpose}" for purpose in APART), "capneg-worker")
        ]
        monitor = HeartbeatMonitor()
        monitored = await stack.enter_async_context(
            _connected(credentials.bus, "capneg-worker-monitor", telemetry, monitor.start_over)
        )
        await monitor.listen(monitored)

        dispatcher, limiter, sweeper = assemble(
            credentials.issuer,
            keyring,
            buses,
            monitor,
            store,
            redis,
            redis_breaker,
            telemetry,
            tracing,
            settings.log,
        )
        ticking = _tick(keyring, store, redis)
        gauging = _gauge_audit(store, telemetry)
        trials = redis_breaker.run(redis.ping), store.breaker.run(store.ping)
        chores = [asyncio.create_task(each) for each in (sweeper.run(), ticking, gauging, *trials)]
        stack.push_async_callback(end, *chores)
        await stack.enter_async_context(publishing_figures(store.bus, telemetry.totals))
        intake = Intake(dispatcher, limiter, telemetry, settings.concurrency, settings.backlog)
        await stack.enter_async_context(_serving(buses, intake))
        web.start(Health(buses, store, redis.ping, stop.is_set))
        _log.info(
            "ready; metrics at http://%s:%d%s", web.server_name, web.server_port, METRICS_PATH
        )
        links = (*buses, monitored, store.bus)
        await _first_of([stop, *(each.closed for each in links)], chores)
        if not stop.is_set():
            cause = next(each.last_error for each in links if each.closed.is_set())
            raise Unavailable(f"NATS closed the connection: {cause}", code="bus_unavailable")
        _log.info("finishing the work in hand")


async def _tick(keyring: Keyring, store: Store, redis: Redis) -> None:
    while True:
        with contextlib.suppress(Error):
            await keyring.refresh(store)
            # So that an idle worker's breaker, and its alert, tell of an outage too.
            with reaching_redis():
                await redis.exists(KEY_PREFIX)
        await asyncio.sleep(LEASE_SECONDS)


async def _gauge_audit(store: Store, telemetry: Telemetry) -> None:
    while True:
        with contextlib.suppress(Error), store.reaching():
            info = await store.jetstream.stream_info(DECISIONS)
            config, state = info.config, info.state
            caps = (state.bytes, config.max_bytes), (state.messages, config.max_msgs)
            fills = (used / cap for used, cap in caps if cap and cap > 0)
            telemetry.audit_fill = max(fills, default=0.0)
        await asyncio.sleep(_GAUGE_SECONDS)


@contextlib.asynccontextmanager
async def _connected(
    access: BusAccess, name: str, telemetry: Telemetry, on_return: Callable[[], None] = lambda: None
) -> AsyncIterator[Bus]:
    bus = Bus(lambda: telemetry.count_bad_message("unreadable"), on_return)
    await bus.open(access, name=name, inbox=PROBE_INBOX)
    try:
        yield bus
    finally:
        await bus.shut()


@contextlib.asynccontextmanager
async def _serving(buses: list[Bus], intake: Intake) -> AsyncIterator[None]:
    *others, general = buses
    accept_apart = partial(intake.accept, apart=True)
    subscriptions = [
        await bus.hear(subjects.from_agent("*", kind), subjects.URGENT_QUEUE, accept_apart)
        for bus, kinds in zip(others, APART.values(), strict=True)
        for kind in kinds
    ]
    subscriptions.append(await general.hear(subjects.FROM_ANY_AGENT, subjects.QUEUE, intake.accept))
    await asyncio.gather(*(bus.flush() for bus in buses))
    try:
        yield
    finally:
        # With NATS gone, nothing in hand could be answered.
        with contextlib.suppress(OSError, nats.errors.Error):
            async with asyncio.timeout(DRAIN_SECONDS):
                if all(each.is_connected for each in buses):
                    for subscription in reversed(subscriptions):
                        await subscription.drain()  # type: ignore[no-untyped-call]
                    await intake.finish()
                    await buses[0].flush()
        await intake.abandon()


async def _first_of(events: list[asyncio.Event], chores: list[asyncio.Task[None]]) -> None:
    """A chore ends only by a fault, which is raised: a worker that cannot sweep must not serve."""
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        done, _ = await asyncio.wait([*waits, *chores], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await end(*waits)
    for task in done:
        task.result()
