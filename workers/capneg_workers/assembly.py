"""Put a worker's parts together."""

from collections.abc import Sequence
from typing import NamedTuple

from redis.asyncio import Redis

from capneg._bus import Bus
from capneg_workers.approvals import Approvals
from capneg_workers.audit import AuditWriter
from capneg_workers.breaker import Breaker
from capneg_workers.cache import DecisionCache
from capneg_workers.cases import Cases
from capneg_workers.costs import Costs
from capneg_workers.decider import Decider
from capneg_workers.directory import Directory
from capneg_workers.dispatcher import Dispatcher
from capneg_workers.documents import DocumentReader
from capneg_workers.feed import Feed
from capneg_workers.finder import Finder
from capneg_workers.grant_desk import GrantDesk
from capneg_workers.handshakes import Handshakes
from capneg_workers.hearing import Hearing
from capneg_workers.heartbeat_monitor import HeartbeatMonitor
from capneg_workers.herald import Herald
from capneg_workers.json_logs import JsonLog
from capneg_workers.judging import Judge
from capneg_workers.keyring import Keyring
from capneg_workers.ledger import Ledger
from capneg_workers.limiter import Limiter
from capneg_workers.locator import Locator
from capneg_workers.mediator import Mediator
from capneg_workers.negotiator import Negotiator
from capneg_workers.offers import Offers
from capneg_workers.pairs import Pairs
from capneg_workers.precedents import Precedents
from capneg_workers.presence import Presence
from capneg_workers.providers import Providers
from capneg_workers.registry import Registry
from capneg_workers.replier import Replier
from capneg_workers.reporter import Reporter
from capneg_workers.reviewer import Reviewer
from capneg_workers.silences import Silences
from capneg_workers.store import Store
from capneg_workers.sweeper import Sweeper
from capneg_workers.telemetry import Telemetry
from capneg_workers.tracing import Tracing
from capneg_workers.trips import Trips


class Parts(NamedTuple):
    dispatcher: Dispatcher
    limiter: Limiter
    sweeper: Sweeper


def assemble(
    issuer: str,
    keyring: Keyring,
    buses: Sequence[Bus],
    monitor: HeartbeatMonitor,
    store: Store,
    redis: Redis,
    redis_breaker: Breaker,
    telemetry: Telemetry,
    tracing: Tracing,
    log: JsonLog,
) -> Parts:
    tracing.follow(redis)
    trips, costs = Trips(redis, redis_breaker, tracing), Costs()
    reporter, limiter = Reporter(telemetry, tracing, log), Limiter(trips, telemetry)
    registry, offers, ledger = Registry(store), Offers(store), Ledger(store)
    documents, directory = DocumentReader(costs), Directory(redis)
    locator, silences = Locator(redis, trips, ledger), Silences(trips)
    audit, herald = AuditWriter(store, keyring), Herald(buses, keyring, telemetry)
    presence, approvals = Presence(redis, trips, issuer), Approvals(store)
    providers = Providers(
        registry, documents, audit, offers, approvals, presence, monitor, directory, silences
    )
    cases = Cases(
        registry, documents, providers, offers, approvals, ledger, locator, Pairs(registry)
    )
    cache = DecisionCache(trips, keyring)
    judge = Judge(cache, Decider(cache, costs), telemetry, tracing)
    mediator = Mediator(registry, documents, Handshakes(redis, keyring), judge, herald, silences)
    hearing = Hearing(limiter, presence, cases, mediator, Precedents(), telemetry)
    reviewer = Reviewer(registry, offers, approvals, ledger, herald)
    dispatcher = Dispatcher(
        issuer=issuer,
        store_breaker=store.breaker,
        registry=registry,
        providers=providers,
        mediator=mediator,
        negotiator=Negotiator(
            issuer, keyring, hearing, audit, locator, reviewer, herald, reporter, tracing
        ),
        finder=Finder(limiter, cases, directory, judge),
        desk=GrantDesk(store, ledger, locator, reviewer, keyring, herald, telemetry),
        feed=Feed(ledger),
        replier=Replier(herald, telemetry),
        telemetry=telemetry,
        reporter=reporter,
        tracing=tracing,
    )
    return Parts(dispatcher, limiter, Sweeper(store, reviewer))
