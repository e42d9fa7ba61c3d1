"""Take one message from the bus to its signed reply. Nothing that it holds can stop the worker."""

import logging
import time
from dataclasses import dataclass

import nats.errors
from msgspec.structs import replace
from nats.aio.msg import Msg

from capneg._bus import Bus
from capneg._clock import now_millis
from capneg_schemas import subjects
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.messages import (
    Advertise,
    AnyMessage,
    Failed,
    GiveUp,
    Heartbeat,
    Negotiate,
    Reply,
    Withdraw,
)
from capneg_schemas.signing import PrivateKey
from capneg_workers.admission import admit, header_of
from capneg_workers.negotiator import Negotiator
from capneg_workers.providers import Providers
from capneg_workers.registry import Member, Registry
from capneg_workers.telemetry import Telemetry

_log = logging.getLogger("capneg.worker")


@dataclass
class Dispatcher:
    bus: Bus
    issuer: str
    key: PrivateKey
    registry: Registry
    providers: Providers
    negotiator: Negotiator
    telemetry: Telemetry
    _quiet_until: float = 0

    async def dispatch(self, raw: Msg) -> None:
        sender = subjects.sender(raw.subject)
        if sender is None or (raw.reply and not subjects.is_in_inbox(sender[0], raw.reply)):
            self.telemetry.count_bad_message("bad_subject")
            return
        reply = await self._reply_to(raw.data, *sender)
        if reply is None or not raw.reply:
            return
        header = header_of(raw.data)
        kid = self.key.public.thumbprint
        reply = replace(reply, kid=kid, nonce=header.nonce, deadline=header.deadline)
        try:
            # Not `raw.respond`, which would send the agent's own headers back through the bus.
            await self.bus.publish(raw.reply, self.key.frame("reply", reply))
        except (OSError, nats.errors.Error) as error:
            self._warn(f"a reply was lost: {error}")

    async def _reply_to(self, frame: bytes, name: str, kind: str) -> Reply | None:
        arrived = time.time()
        try:
            sender, message = await self._admit(frame, name, kind)
            return await self._handle(message, frame, sender, arrived)
        except InvalidInput as error:
            return Failed("invalid", error.code, error.problem, error.source, error.field)
        except Unavailable as error:
            if error.code != "provider_absent":
                self._warn(f"{error} ({error.__cause__!r})")
            return Failed("unavailable", error.code, str(error), retry_after=error.retry_after)
        except Exception:  # noqa: BLE001 - the agent still gets an answer
            _log.exception("a %s message from %s met a fault in capneg", kind, name)
            return Failed("unavailable", "internal", "the worker failed; its log has the cause")

    async def _admit(self, frame: bytes, name: str, kind: str) -> tuple[Member, AnyMessage]:
        sender = await self.registry.member(name)
        try:
            if sender is None:
                raise InvalidInput(f"{name} is not enrolled", code="unauthenticated")
            return sender, admit(frame, sender, kind, self.issuer, now_millis())
        except InvalidInput as error:
            self.telemetry.count_bad_message(error.code)
            raise

    async def _handle(
        self, message: AnyMessage, frame: bytes, sender: Member, arrived: float
    ) -> Reply | None:
        match message:
            case Negotiate():
                try:
                    return await self.negotiator.negotiate(message, sender, arrived)
                except InvalidInput:
                    self.telemetry.count_negotiation("invalid")
                    raise
            case GiveUp():
                self.telemetry.count_negotiation("unavailable")
                return None
            case Advertise():
                policy = await self.registry.policy_in_force()
                return await self.providers.advertise(message, frame, policy.value)
            case Heartbeat():
                return await self.providers.heartbeat(message, frame)
            case Withdraw():
                return await self.providers.withdraw(message)

    def _warn(self, text: str) -> None:
        """At most once a second: in an outage every message fails alike."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + 1
            _log.warning("%s", text)
