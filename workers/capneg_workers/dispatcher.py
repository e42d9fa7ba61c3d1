"""Take one message from the bus to its signed reply. Nothing that it holds can stop the worker."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from capneg._clock import now_millis
from capneg_schemas import messages
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.headers import AFTER
from capneg_schemas.messages import AnyMessage
from capneg_schemas.replies import Failed, Reply
from capneg_workers.admission import admit
from capneg_workers.arrivals import Arrival
from capneg_workers.breaker import Breaker
from capneg_workers.feed import Feed
from capneg_workers.finder import Finder
from capneg_workers.grant_desk import GrantDesk
from capneg_workers.mediator import Mediator
from capneg_workers.negotiator import Negotiator
from capneg_workers.providers import Providers
from capneg_workers.registry import Member, Registry
from capneg_workers.replier import Replier, invalid
from capneg_workers.reporter import Attempt, Reporter
from capneg_workers.telemetry import Telemetry
from capneg_workers.tracing import Tracing

_Other = (messages.Bundle | messages.GiveUp | messages.Find | messages.Follow) | (
    messages.HandshakeMessage | messages.PresenceMessage | messages.GrantMessage
)

_NO_FAULT_OF_OURS: Final = frozenset(
    {"provider_absent", "awaiting_provider", "handshake_timeout", "changed", "rate_limited"}
)
_NEGOTIATING: Final = ("negotiate", "query", "bind", "decline", "find")

_log = logging.getLogger("capneg.worker")


@dataclass
class Dispatcher:
    issuer: str
    store_breaker: Breaker
    registry: Registry
    providers: Providers
    mediator: Mediator
    negotiator: Negotiator
    finder: Finder
    desk: GrantDesk
    feed: Feed
    replier: Replier
    telemetry: Telemetry
    reporter: Reporter
    tracing: Tracing
    _quiet_until: float = 0

    async def dispatch(self, arrival: Arrival, waited: float) -> None:
        """`waited` is the seconds for which it was queued."""
        self.replier.settle(arrival, await self._reply_to(arrival, waited))

    async def _reply_to(self, arrival: Arrival, waited: float) -> Reply | bytes | None:
        arrived, name, kind = time.time(), arrival.agent, arrival.kind
        try:
            if kind in _NEGOTIATING:
                self.store_breaker.check()
            sender, message = await self._admit(arrival, waited)
            is_lone = self.replier.has_only_one and arrival.bundle is None
            attempt = Attempt(
                sender, arrived, self.replier.cause(arrival.headers.get(AFTER)), is_lone
            )
            if isinstance(message, messages.Negotiate):
                return await self._negotiate(message, attempt, arrival.headers)
            return await self._handle(message, arrival.frame, attempt)
        except InvalidInput as error:
            return invalid(error)
        except Denied as error:
            return Failed("denied", error.code, str(error))
        except Unavailable as error:
            if error.code not in _NO_FAULT_OF_OURS:
                self._warn(f"{error} ({error.__cause__!r})")
            return Failed("unavailable", error.code, str(error), retry_after=error.retry_after)
        except Exception:  # noqa: BLE001 - the agent still gets an answer
            _log.exception("a %s message from %s met a fault in capneg", kind, name)
            return Failed("unavailable", "internal", "the worker failed; its log has the cause")

    async def _admit(self, arrival: Arrival, waited: float) -> tuple[Member, AnyMessage]:
        sender = await self.registry.member(arrival.agent)
        try:
            if sender is None:
                raise InvalidInput(f"{arrival.agent} is not enrolled", code="unauthenticated")
            # Time in the worker's own queue is no sign of a wrong clock.
            return admit(arrival, sender, self.issuer, now_millis() - int(waited * 1000))
        except InvalidInput as error:
            self.telemetry.count_bad_message(error.code)
            raise

    async def _negotiate(
        self, message: messages.Negotiate, attempt: Attempt, headers: Mapping[str, str]
    ) -> Reply | bytes:
        if attempt.after is not None:
            self.telemetry.count_retry(attempt.after)
        with self.tracing.serving(message, headers, attempt.arrived):
            try:
                return await self.negotiator.negotiate(message, attempt)
            except (InvalidInput, Denied) as error:
                if error.code != "out_of_order":
                    self.reporter.invalid(message, attempt, error)
                raise

    async def _handle(self, message: _Other, frame: bytes, attempt: Attempt) -> Reply | None:
        match message:
            case messages.Bundle():
                problem = f"a bundle may take {messages.MAX_BUNDLE_BYTES:,} bytes"
                raise InvalidInput(problem, code="too_large")
            case messages.GiveUp():
                self.reporter.given_up(attempt)
                return None
            case messages.Answer() | messages.Approve() | messages.Refuse():
                return await self.mediator.hear_provider(message)
            case messages.Advertise():
                return await self.providers.advertise(message, frame)
            case messages.Heartbeat():
                return await self.providers.heartbeat(message, frame)
            case messages.Withdraw():
                return await self.providers.withdraw(message)
            case messages.Find():
                return await self.finder.find(message, attempt.sender)
            case messages.Follow():
                return await self.feed.follow(message)
            case _:
                return await self.desk.serve(message, frame)

    def _warn(self, text: str) -> None:
        """At most once a second: in an outage every message fails alike."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + 1
            _log.warning("%s", text)
