"""One signed exchange with the broker."""

import contextlib
import secrets
from typing import Any, Final, TypeVar

import msgspec
import nats.errors

from capneg._bus import Bus
from capneg._clock import now_millis
from capneg_schemas import subjects
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.messages import VERSION, AnyReply, Failed, Message, Reply, kind_of
from capneg_schemas.signing import PrivateKey, PublicKey, body_of

_DECODER: Final = msgspec.json.Decoder(AnyReply)

R = TypeVar("R", bound=Reply)


class NoAnswer(Unavailable):
    """No worker was heard from, as opposed to one that said it could not decide."""


class Channel:
    def __init__(self, credentials: AgentCredentials, key: PrivateKey) -> None:
        self._credentials = credentials
        self._key = key
        self._bus: Bus | None = None
        self.broker_keys = [PublicKey(text) for text in credentials.broker.keys]

    @property
    def is_open(self) -> bool:
        return self._bus is not None

    async def open(self) -> None:
        name, bus = self._credentials.name, Bus()
        await bus.open(self._credentials.bus, name=name, inbox=subjects.inbox(name))
        self._bus = bus

    async def close(self) -> None:
        bus, self._bus = self._bus, None
        if bus:
            await bus.shut()

    async def ask(self, kind: type[Message], answer: type[R], timeout: float, **fields: Any) -> R:
        bus = self._connected()
        message = self._message(kind, timeout, fields)
        frame = self._key.frame("message", message)
        bus.check_size(frame, "the message")
        try:
            response = await bus.request(_subject(message), frame, timeout)
        except nats.errors.NoRespondersError:
            raise NoAnswer("no worker is running", code="no_workers") from None
        except TimeoutError:
            raise NoAnswer("no worker answered in time", code="timeout") from None
        except (OSError, nats.errors.Error) as error:
            raise NoAnswer(f"NATS is unreachable: {error}", code="bus_unavailable") from None
        reply = self._read(response.data, message)
        if isinstance(reply, Failed):
            raise _error_of(reply)
        if not isinstance(reply, answer):
            raise NoAnswer("the reply is of the wrong type", code="bad_reply")
        return reply

    async def tell(self, kind: type[Message]) -> None:
        """Send a message that needs no answer and may be lost."""
        with contextlib.suppress(Error, OSError, nats.errors.Error):
            message = self._message(kind, 1, {})
            await self._connected().publish(_subject(message), self._key.frame("message", message))

    def _connected(self) -> Bus:
        if self._bus is None:
            problem = "the agent is not connected: use it inside `async with capneg.connect(…)`"
            raise InvalidInput(problem, code="not_connected")
        # Buffered until a reconnection, the message would only arrive too late.
        if not self._bus.is_connected:
            raise NoAnswer("the connection to NATS is down", code="bus_unavailable")
        return self._bus

    def _message(self, kind: type[Message], timeout: float, fields: dict[str, Any]) -> Message:
        now = now_millis()
        return kind(
            v=VERSION,
            broker=self._credentials.broker.issuer,
            agent=self._credentials.name,
            nonce=secrets.token_urlsafe(16),
            sent=now,
            deadline=now + int(timeout * 1000),
            **fields,
        )

    def _read(self, frame: bytes, message: Message) -> Reply:
        if not any(key.has_signed("reply", frame) for key in self.broker_keys):
            raise NoAnswer("the reply is not signed by the broker", code="bad_reply")
        try:
            reply: Reply = _DECODER.decode(body_of(frame))
        except msgspec.DecodeError as error:
            raise NoAnswer(f"the reply cannot be read: {error}", code="bad_reply") from None
        if reply.nonce != message.nonce:
            raise NoAnswer("the reply answers another message", code="bad_reply")
        return reply


def _subject(message: Message) -> str:
    return subjects.from_agent(message.agent, kind_of(message))


def _error_of(reply: Failed) -> Error:
    if reply.error == "unavailable":
        return Unavailable(reply.message, code=reply.code, retry_after=reply.retry_after or 1.0)
    return InvalidInput(reply.message, code=reply.code, source=reply.source, field=reply.field)
