"""A worker's life: connect, wire the parts together, serve, and finish the accepted messages."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import nats.errors

from capneg._nats import Bus
from capneg._readers import read_document
from capneg._tasks import end
from capneg_schemas import wire
from capneg_schemas.credentials import BusAccess, WorkerCredentials
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.records import StoredDocument
from capneg_schemas.signing import jwks
from capneg_workers.constants import DRAIN_SECONDS, MAX_STALE_SECONDS, METRICS_PATH
from capneg_workers.handlers.authorize import AuthorizeHandler
from capneg_workers.handlers.calls import CallHandler
from capneg_workers.handlers.discovery import DiscoveryHandler
from capneg_workers.handlers.events import EventFeed
from capneg_workers.handlers.grants import GrantHandler
from capneg_workers.handlers.handshake import HandshakeCoordinator
from capneg_workers.handlers.negotiate import NegotiateHandler
from capneg_workers.handlers.ownership import OwnershipHandler
from capneg_workers.handlers.probes import ProbeHandler
from capneg_workers.handlers.providers import ProviderHandler
from capneg_workers.server.dispatch import Dispatcher
from capneg_workers.server.http import PROBE_INBOX, Health, WebServer
from capneg_workers.server.intake import KINDS_BY_LANE, Intake
from capneg_workers.server.replies import Replier
from capneg_workers.services.absence import AbsenceMonitor
from capneg_workers.services.clock import ClockMonitor
from capneg_workers.services.confirmations import ConfirmationMonitor
from capneg_workers.services.context import ContextLoader
from capneg_workers.services.decisions import DecisionService, EngineRunner
from capneg_workers.services.disk import DiskMonitor
from capneg_workers.services.documents import CpuQuota, DocumentReader
from capneg_workers.services.instances import InstanceMonitor
from capneg_workers.services.notifier import Notifier
from capneg_workers.services.quotas import Quotas
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.services.revalidation import Revalidator
from capneg_workers.services.snapshots import SnapshotWriter
from capneg_workers.services.sweeper import Sweeper
from capneg_workers.store.audit import AuditWriter
from capneg_workers.store.budgets import Budgets
from capneg_workers.store.cache import DecisionCache, GrantIndex
from capneg_workers.store.capacity import AuditCapacity
from capneg_workers.store.confirmations import Confirmations
from capneg_workers.store.grants import Ledger
from capneg_workers.store.handshakes import HandshakeStore, ProviderBreaker
from capneg_workers.store.jetstream import (
    REPLY_SYNC_SECONDS,
    SYNC_SECONDS,
    Store,
    StreamMissing,
    open_store,
)
from capneg_workers.store.keys import Keyring
from capneg_workers.store.layout import CONFIG
from capneg_workers.store.misses import MissStore
from capneg_workers.store.offers import Approvals, Offers
from capneg_workers.store.partitions import Partitioning
from capneg_workers.store.presence import DiscoveryIndex, Presence
from capneg_workers.store.probes import Probes
from capneg_workers.store.redis import KEY_PREFIX, RedisStore, open_redis
from capneg_workers.store.registry import Registry
from capneg_workers.store.standing import StandingIndex, WakeEvents
from capneg_workers.store.vouching import wait_for_a_witness
from capneg_workers.store.witness import witnessing
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.otlp import open_telemetry
from capneg_workers.telemetry.reporter import Reporter
from capneg_workers.telemetry.tracing import Tracing

_GAUGE_SECONDS: Final = 5
_WAITING_SECONDS: Final = 0.5
_PENDING_MESSAGES: Final = 16_384
"""The most in one subscription's buffer, whose limit in bytes does not count headers."""

_CONNECTIONS: Final = (
    ("capneg-worker-revocations", wire.URGENT_QUEUE, ("revocation",)),
    ("capneg-worker-guards", wire.URGENT_QUEUE, ("guard",)),
    (
        "capneg-worker",
        wire.QUEUE,
        (
            *("negotiation", "provider", "heartbeat", "background"),
            *("ownership", "authorization", "probes"),
        ),
    ),
)
"""Each one's name, queue group and lanes. A flood delays what is behind it on its connection."""

_log = logging.getLogger("capneg.worker")


@dataclass(frozen=True)
class WorkerSettings:
    credentials: WorkerCredentials
    reread: Callable[[], WorkerCredentials]
    """Reads the credentials again, for a key that a rotation has added."""
    policy: Policy | None
    """Stored if there is none and NATS lets this worker, as it does with an earlier release's."""
    concurrency: int
    backlog: int
    http_host: str
    http_port: int


async def run_worker(settings: WorkerSettings, stop: asyncio.Event) -> None:
    """Serve until `stop` is set. Raises Unavailable if NATS closes a connection for good."""
    credentials = settings.credentials
    keyring = Keyring(credentials, settings.reread)
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        metrics, tracing = await enter(open_telemetry())
        web = WebServer(
            settings.http_host,
            settings.http_port,
            metrics.registry,
            lambda: encode(jwks(*keyring.public)),
        )
        stack.callback(web.stop)

        if (store := await _prepared_store(stack, settings, stop)) is None:
            return
        store.sync_seconds = REPLY_SYNC_SECONDS
        await wait_for_a_witness(store, stop)
        if stop.is_set():
            return
        await enter(witnessing(store))
        await keyring.refresh(store)
        client = await enter(open_redis(credentials.redis_url))
        redis = RedisStore(client, tracing)
        metrics.observe_breakers(
            lambda: {"redis": redis.breaker.state, "jetstream": store.breaker.state}
        )
        connect = partial(_connected, credentials.bus, metrics)
        buses = [await enter(connect(name)) for name, _, _ in _CONNECTIONS]
        monitored = await enter(connect("capneg-worker-monitor"))
        clock = ClockMonitor(store)
        await clock.start()
        metrics.observe_clock(lambda: clock.skew)

        intake, loops = assemble(settings, keyring, buses, clock, store, redis, metrics, tracing)
        background = [
            *(asyncio.create_task(each.run()) for each in loops),
            asyncio.create_task(_refresh_keys_and_probe_redis(keyring, store, redis)),
            asyncio.create_task(_gauge_audit(store, metrics)),
            asyncio.create_task(redis.watch(credentials.redis_url)),
            asyncio.create_task(clock.run()),
            asyncio.create_task(AbsenceMonitor(store, monitored).run()),
            asyncio.create_task(store.breaker.run(store.ping)),
        ]
        stack.push_async_callback(end, *background)
        await enter(SnapshotWriter(store, redis, clock, metrics, web.server_port).running())
        await enter(_serving(buses, intake))
        web.start(Health(buses, store, client.ping, stop.is_set, lambda: clock.is_outvoted))
        _log.info(
            "ready; metrics at http://%s:%d%s", web.server_name, web.server_port, METRICS_PATH
        )

        links = (*buses, monitored, store.bus)
        await _first_of([stop, *(each.closed for each in links)], background)
        if not stop.is_set():
            cause = next(each.last_error for each in links if each.closed.is_set())
            raise Unavailable(f"NATS closed the connection: {cause}", code="bus_unavailable")
        _log.info("finishing the work in hand")


def assemble(
    settings: WorkerSettings,
    keyring: Keyring,
    buses: Sequence[Bus],
    clock: ClockMonitor,
    store: Store,
    redis: RedisStore,
    metrics: Metrics,
    tracing: Tracing,
) -> tuple[Intake, tuple[Sweeper, DiskMonitor, ConfirmationMonitor, InstanceMonitor]]:
    """Build the floors from the bottom up: stores, services, handlers and the server."""
    issuer, reporter = settings.credentials.issuer, Reporter(metrics, tracing)

    registry, offers, approvals = Registry(store), Offers(store), Approvals(store)
    probes, misses = Probes(store, registry), MissStore(store)
    ledger, disk = Ledger(store), DiskMonitor(store, metrics)
    quotas = Quotas(redis, registry, ledger, disk, metrics)
    audit = AuditWriter(store, keyring, quotas.charge)
    cache, grant_index = DecisionCache(redis, keyring, quotas.charge), GrantIndex(redis, ledger)
    presence = Presence(redis, keyring, quotas.charge)
    index = DiscoveryIndex(redis, quotas.charge)
    handshake_store, breaker = HandshakeStore(redis, keyring, quotas.charge), ProviderBreaker(redis)
    confirmations = Confirmations(store, registry, quotas.charge)
    budgets = Budgets(store, quotas.charge, lambda: time.time() - clock.skew)

    quota, limiter = CpuQuota(), RateLimiter(redis, registry, metrics)
    documents, notifier = DocumentReader(quota), Notifier(buses, keyring, metrics)
    contexts = ContextLoader(
        registry, documents, offers, approvals, presence, ledger, grant_index, probes
    )
    decisions = DecisionService(cache, EngineRunner(cache, quota, tracing), metrics)
    revalidator = Revalidator(registry, offers, approvals, probes, ledger, notifier)

    handshakes = HandshakeCoordinator(
        registry, documents, handshake_store, decisions, notifier, breaker
    )
    wakes = WakeEvents(store)
    negotiations = NegotiateHandler(
        issuer,
        keyring,
        limiter,
        contexts,
        decisions,
        handshakes,
        audit,
        grant_index,
        budgets,
        revalidator,
        notifier,
        reporter,
        tracing,
        wakes,
    )
    standing = StandingIndex(store, redis, registry, offers, index)
    claims = ProbeHandler(
        limiter, registry, contexts, index, grant_index, probes, misses, standing, wakes, notifier
    )
    dispatcher = Dispatcher(
        issuer=issuer,
        keyring=keyring,
        store_breaker=store.breaker,
        clock=clock,
        disk=disk,
        registry=registry,
        negotiations=negotiations,
        handshakes=handshakes,
        providers=ProviderHandler(
            registry, documents, audit, offers, approvals, presence, index, breaker
        ),
        discovery=DiscoveryHandler(
            limiter,
            registry,
            documents,
            contexts,
            index,
            decisions,
            standing,
            probes,
            misses,
            claims,
        ),
        grants=GrantHandler(ledger, grant_index, revalidator, keyring, notifier, metrics),
        calls=CallHandler(store, ledger.history.calls, quotas, metrics),
        events=EventFeed(ledger, registry),
        ownership=OwnershipHandler(store, quotas.charge),
        authorizations=AuthorizeHandler(
            grant_index=grant_index,
            contexts=contexts,
            budgets=budgets,
            confirmations=confirmations,
            metrics=metrics,
        ),
        reporter=reporter,
        metrics=metrics,
        tracing=tracing,
    )
    intake = Intake(
        dispatcher, Replier(notifier), limiter, metrics, settings.concurrency, settings.backlog
    )
    # Nobody waits for a sweep's reply, and one that fails is not tried again for seconds.
    sweeper = Sweeper(store, replace(revalidator, sync_seconds=SYNC_SECONDS), clock)
    answers = ConfirmationMonitor(confirmations, notifier, metrics)
    return intake, (sweeper, disk, answers, InstanceMonitor(store, sweeper.revalidator, clock))


async def _prepared_store(
    stack: contextlib.AsyncExitStack, settings: WorkerSettings, stop: asyncio.Event
) -> Store | None:
    """Wait for the streams and a policy, which are the operator's to make. None once it stops."""
    store: Store | None = None
    seed, has_told = settings.policy, False
    while not stop.is_set():
        with contextlib.suppress(StreamMissing):
            opening = open_store(settings.credentials.store, "capneg-store", needs_queues=True)
            store = store or await stack.enter_async_context(opening)
            if await _has_policy(store, settings.policy):
                return store
            if seed:
                # NATS answers a write that it forbids with silence.
                with contextlib.suppress(Unavailable):
                    await Registry(store).seed_policy(seed)
                seed = None
                continue
        if not has_told:
            _log.warning(
                "not ready: waiting for the streams and a policy, which this worker may not store; "
                "run `capneg policy set FILE`, or give --policy to the controller"
            )
            has_told = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _WAITING_SECONDS)
    return None


async def _has_policy(store: Store, given: Policy | None) -> bool:
    """A damaged one counts. It grants nothing, and the worker must still revoke."""
    try:
        stored, _ = await store.load(CONFIG, "policy", StoredDocument)
    except InvalidInput as error:
        if error.field == "format":
            raise
        _log.error("nothing is granted until you run `capneg policy set FILE`: %s", error)
        return True
    if stored is None:
        return False
    in_force = await Registry(store).policy()
    if given and read_document(encode(given), Policy, "policy").digest != in_force.digest:
        _log.warning(
            "the policy file differs from the stored policy, which stays in force; "
            "to replace it, run `capneg policy set FILE`"
        )
    return True


async def _refresh_keys_and_probe_redis(keyring: Keyring, store: Store, redis: RedisStore) -> None:
    while True:
        with contextlib.suppress(Error):
            await keyring.refresh(store)
            # So that an idle worker's breaker opens in an outage too, and its alert fires.
            await redis.call("EXISTS", KEY_PREFIX)
        await asyncio.sleep(MAX_STALE_SECONDS)


async def _gauge_audit(store: Store, metrics: Metrics) -> None:
    partitioning = Partitioning(store)
    while True:
        with contextlib.suppress(Error):
            rooms = [await AuditCapacity.of(store, name) for name in await partitioning.streams()]
            metrics.audit_fill = max(each.fill() for each in rooms)
        await asyncio.sleep(_GAUGE_SECONDS)


@contextlib.asynccontextmanager
async def _connected(access: BusAccess, metrics: Metrics, name: str) -> AsyncIterator[Bus]:
    bus = Bus(lambda: metrics.count_bad_message("unreadable"))
    await bus.open(access, name=name, inbox=PROBE_INBOX)
    try:
        yield bus
    finally:
        await bus.shut()


@contextlib.asynccontextmanager
async def _serving(buses: list[Bus], intake: Intake) -> AsyncIterator[None]:
    """Subscribe. On exit, take no new message, and give the accepted ones time to finish."""
    subscriptions = [
        await bus.subscribe(
            wire.from_agent("*", kind),
            queue,
            intake.accept,
            pending_msgs_limit=_PENDING_MESSAGES,
        )
        for bus, (_, queue, lanes) in zip(buses, _CONNECTIONS, strict=True)
        for lane in lanes
        for kind in KINDS_BY_LANE[lane]
    ]
    await asyncio.gather(*(bus.flush() for bus in buses))
    try:
        yield
    finally:
        with contextlib.suppress(OSError, nats.errors.Error):
            async with asyncio.timeout(DRAIN_SECONDS):
                # With NATS gone, nothing could be answered.
                if all(each.is_connected for each in buses):
                    await asyncio.gather(*(each.drain() for each in subscriptions))  # type: ignore[no-untyped-call]
                    await intake.finish()
                    await buses[0].flush()
        await intake.abandon()


async def _first_of(events: list[asyncio.Event], tasks: list[asyncio.Task[None]]) -> None:
    """A task ends only by a fault, which is raised: a worker that cannot sweep must not serve."""
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        done, _ = await asyncio.wait([*waits, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await end(*waits)
    for task in done:
        task.result()
