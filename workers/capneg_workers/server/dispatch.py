"""Authenticate a message, call its handler, and turn any error into a reply."""

import logging
import time
from dataclasses import dataclass, field
from typing import Final

from capneg._clock import now_millis
from capneg._token_bucket import TokenBucket
from capneg_schemas import wire
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.instances import address_of
from capneg_schemas.wire import AFTER, AnyMessage, Failed, Reply
from capneg_workers.handlers.authorize import AuthorizeHandler
from capneg_workers.handlers.calls import CallHandler
from capneg_workers.handlers.discovery import DiscoveryHandler
from capneg_workers.handlers.events import EventFeed
from capneg_workers.handlers.grants import GrantHandler
from capneg_workers.handlers.handshake import HandshakeCoordinator
from capneg_workers.handlers.negotiate import NegotiateHandler
from capneg_workers.handlers.ownership import OwnershipHandler
from capneg_workers.handlers.providers import ProviderHandler
from capneg_workers.server.incoming import IncomingMessage, authenticate, sent_at
from capneg_workers.server.replies import failure
from capneg_workers.services.clock import ClockMonitor
from capneg_workers.services.disk import DiskMonitor
from capneg_workers.store.breaker import CircuitBreaker
from capneg_workers.store.capacity import FULL_AT, AuditFull
from capneg_workers.store.keys import Keyring
from capneg_workers.store.registry import Member, Registry
from capneg_workers.telemetry import labels
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.reporter import Attempt, Reporter
from capneg_workers.telemetry.tracing import Tracing

_NEEDING_THE_AUDIT: Final = ("negotiate", "query", "bind", "decline", "find")
"""The kinds that JetStream's open breaker refuses. Every other message is always tried."""
_ORDINARY_FAILURES: Final = frozenset(
    {"provider_absent", "awaiting_provider", "handshake_timeout", "changed", "rate_limited"}
)
_UNLOGGED: Final = _ORDINARY_FAILURES | {"worker_clock"}
"""The monitor of the clock logs for itself."""
_AUDIT_FULL_SECONDS: Final = 5
_OF_A_HOLDER: Final = (
    *(wire.GiveUp, wire.Follow, wire.Revoke),
    *(wire.Load, wire.CheckGrant, wire.ListBudgets, wire.ListKeys),
)

_log = logging.getLogger("capneg.worker")


@dataclass
class Dispatcher:
    issuer: str
    keyring: Keyring
    store_breaker: CircuitBreaker
    clock: ClockMonitor
    disk: DiskMonitor
    registry: Registry
    negotiations: NegotiateHandler
    handshakes: HandshakeCoordinator
    providers: ProviderHandler
    discovery: DiscoveryHandler
    grants: GrantHandler
    calls: CallHandler
    events: EventFeed
    ownership: OwnershipHandler
    authorizations: AuthorizeHandler
    reporter: Reporter
    metrics: Metrics
    tracing: Tracing
    # In an outage every message fails alike, so one warning a second is enough.
    _warnings: TokenBucket = field(default_factory=lambda: TokenBucket(1, 1))
    _audit_full_until: float = 0

    async def dispatch(self, incoming: IncomingMessage, waited: float) -> Reply | None:
        """The reply, if the message has one. `waited` is the seconds for which it was queued."""
        arrived, began = time.time(), time.monotonic()
        try:
            if incoming.kind in _NEEDING_THE_AUDIT:
                self.store_breaker.check()
            sender, message = await self._authenticate(incoming, waited)
            if sender.only_provider:
                _check_confinement(message, sender.address, sender.only_provider)
            after = self._retry_cause(incoming.headers.get(AFTER))
            attempt = Attempt(labels.peer_type(sender.labels), arrived, after)
            reply = await self._handle(message, incoming, sender, attempt)
            # The clock may have been set meanwhile, and the reply may state its time.
            self._check_own_clock(incoming, time.monotonic() - began + waited)
            return reply
        except (InvalidInput, Denied) as error:
            return failure(error)
        except Unavailable as error:
            self._note_failure(error, incoming.agent)
            return failure(self.disk.explain(error))
        except Exception:  # noqa: BLE001 - the agent still gets an answer
            _log.exception(
                "a %s message from %s met a fault in capneg", incoming.kind, incoming.agent
            )
            self.metrics.count_failure("internal")
            return Failed("unavailable", "internal", "the worker failed; its log has the cause")

    def _check_own_clock(self, incoming: IncomingMessage, waited: float) -> None:
        if self.clock.is_off:
            self.clock.check(sent_at(incoming.body) + waited)

    async def _authenticate(
        self, incoming: IncomingMessage, waited: float
    ) -> tuple[Member, AnyMessage]:
        if incoming.instance:
            sender = await self.registry.live_instance(incoming.agent, incoming.instance)
        else:
            sender = await self.registry.member(incoming.agent)
        self._check_own_clock(incoming, waited)
        try:
            if sender is None:
                raise await self._why_unknown(incoming)
            # Time in the worker's own queue is no sign of a wrong clock.
            arrived = now_millis() - int(waited * 1000)
            return authenticate(incoming, sender, self.keyring, self.issuer, arrived)
        except InvalidInput as error:
            self.metrics.count_bad_message(error.code)
            raise

    async def _why_unknown(self, incoming: IncomingMessage) -> InvalidInput:
        agent, id_ = incoming.agent, incoming.instance
        known = await self.registry.instance(agent, id_) if id_ else None
        if not (known and known.instance):
            return InvalidInput(f"{address_of(agent, id_)} is not enrolled", code="unauthenticated")
        if known.instance.ended_at is not None:
            return InvalidInput(f"{known.address} was cut off", code="unauthenticated")
        problem = f"the credentials of {known.address} have expired, and were not renewed"
        return InvalidInput(problem, code="credentials_expired")

    async def _handle(
        self, message: AnyMessage, incoming: IncomingMessage, sender: Member, attempt: Attempt
    ) -> Reply | None:
        match message:
            case wire.Negotiate():
                with self.tracing.serving(message, incoming.headers, attempt.arrived):
                    return await self._negotiate(message, sender, attempt)
            case wire.GiveUp():
                self.reporter.given_up(sender.name, attempt)
                return None
            case wire.Answer() | wire.Approve() | wire.Refuse():
                return await self.handshakes.take_provider_step(message)
            case wire.Advertise() | wire.Heartbeat() | wire.Withdraw():
                return await self.providers.serve(message, sender)
            case _ if isinstance(message, wire.Find | wire.ProbeMessage):
                return await self.discovery.serve(message, sender, incoming.frame)
            case wire.Follow():
                is_replica = await self.providers.is_replica(sender)
                return await self.events.follow(message, sender, is_replica=is_replica)
            case wire.Authorize():
                return await self.authorizations.authorize(message, sender)
            case wire.ListBudgets():
                return await self.authorizations.list_budgets(message, sender)
            case wire.Report():
                return await self.calls.report(message, sender, incoming.frame)
            case _ if isinstance(message, wire.OwnershipMessage):
                return await self.ownership.serve(message)
            case _:
                return await self.grants.serve(message, sender)

    async def _negotiate(self, message: wire.Negotiate, sender: Member, attempt: Attempt) -> Reply:
        if attempt.after is not None:
            self.metrics.count_retry(attempt.after)
        try:
            return await self.negotiations.negotiate(message, sender, attempt)
        except (InvalidInput, Denied) as error:
            if error.code != "out_of_order":
                self.reporter.invalid(message, attempt, error)
            raise

    def _note_failure(self, error: Unavailable, agent: str) -> None:
        if error.code not in _UNLOGGED and self._warnings.take():
            _log.warning("%s (%r)", error, error.__cause__)
        if isinstance(error, AuditFull):
            self._audit_full_until = time.monotonic() + _AUDIT_FULL_SECONDS
            self.metrics.count_failure("audit_full")
        elif error.code != "awaiting_provider":  # That is an ordinary step of a handshake.
            self.metrics.count_failure(error.code, agent)

    def _retry_cause(self, claimed: str | None) -> str | None:
        """A requester repeats the code that it got, and a full audit has none of its own."""
        is_full = claimed == "store_unavailable" and (
            time.monotonic() < self._audit_full_until or (self.metrics.audit_fill or 0) >= FULL_AT
        )
        return "audit_full" if is_full else claimed


def _check_confinement(message: AnyMessage, sender: str, provider: str) -> None:
    """The handlers of the kinds that pass give such an instance only its own grants."""
    if isinstance(message, wire.Negotiate):
        is_allowed = message.provider == provider and not (message.parent or message.exchanges)
    else:
        is_allowed = isinstance(message, _OF_A_HOLDER)
    if not is_allowed:
        raise Denied(f"{sender} may only hold grants of {provider}'s", code="confined")
