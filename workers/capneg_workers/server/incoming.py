"""An incoming message, and its authentication.

A message is accepted only if it is well formed, fresh, and signed by the agent whose subject it
came on. Each negotiation of a bundle is queued, limited and decided as if it had come alone; they
share the bundle's signature and one reply.
"""

import asyncio
from collections.abc import Mapping
from typing import Final

import msgspec

from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import InvalidInput
from capneg_schemas.instances import address_of
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    MAX_BUNDLE_BYTES,
    MAX_TIMEOUT_SECONDS,
    VERSION,
    AnyMessage,
    Authorize,
    Bundle,
    Bundled,
    Count,
    Decided,
    Failed,
    Header,
    Negotiate,
    Reply,
    kind_of,
)
from capneg_workers.store.registry import Member


class _Times(msgspec.Struct):
    sent: Count
    deadline: Count


_TIMES: Final = msgspec.json.Decoder(_Times)
_HEADER: Final = msgspec.json.Decoder(Header)
_MESSAGE: Final = msgspec.json.Decoder(AnyMessage)
_BUNDLE: Final = msgspec.json.Decoder(Bundle)
_SKEW: Final = CLOCK_SKEW_SECONDS * 1000
_LONGEST: Final = MAX_TIMEOUT_SECONDS * 1000


class IncomingMessage(msgspec.Struct, frozen=True):
    """Not yet authenticated. `agent`, `instance` and `kind` come from its subject.

    A member of a bundle has a `place` there, and no `frame` of its own.
    """

    agent: str
    instance: str | None
    kind: str
    reply: str
    frame: bytes
    body: bytes
    headers: Mapping[str, str]
    bundle: "OpenBundle | None" = None
    place: int = 0

    @property
    def identity(self) -> tuple[str, bytes]:
        """The same for every copy of it: the sender, and enough of the signature."""
        return address_of(self.agent, self.instance), self.frame[:32]


class OpenBundle:
    """Collects the replies to a bundle's members."""

    def __init__(self, whole: IncomingMessage, count: int) -> None:
        self.whole = whole
        self.checked: tuple[Member, Member | InvalidInput] | None = None
        """The enrolment that its signature was checked against, and the signer or the error."""
        self.size = self.open = count
        self.shed = 0
        self.timer: asyncio.Task[None] | None = None
        self._replies: list[Decided | Failed | None] = [None] * count
        self._is_closed = False

    def settle(self, place: int, reply: Reply | None) -> None:
        self._replies[place] = reply if isinstance(reply, Decided | Failed) else None
        self.open -= 1

    def close(self) -> Reply | None:
        """The reply to the whole bundle, or None if it was closed before."""
        was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return None
        if self.checked is None or isinstance(self.checked[1], InvalidInput):
            for each in self._replies:
                if isinstance(each, Failed) and each.error == "invalid":
                    return each
        return Bundled(tuple(self._replies))


def unbundled(whole: IncomingMessage) -> list[IncomingMessage]:
    """The bundle's members. A malformed or oversized bundle stays whole, to be refused as such."""
    if len(whole.frame) > MAX_BUNDLE_BYTES:
        return [whole]
    try:
        bodies = _BUNDLE.decode(whole.body).messages
    except UNREADABLE:
        return [whole]
    bundle = OpenBundle(whole, len(bodies))
    sender = whole.agent, whole.instance
    return [
        IncomingMessage(*sender, "negotiate", whole.reply, b"", bytes(body), {}, bundle, place)
        for place, body in enumerate(bodies)
    ]


def header_of(body: bytes) -> Header:
    try:
        return _HEADER.decode(body)
    except UNREADABLE:
        return Header()


def timeout_of(body: bytes) -> float:
    """The seconds that the sender waits for an answer. Both ends are by the sender's own clock."""
    try:
        times = _TIMES.decode(body)
    except UNREADABLE:
        return MAX_TIMEOUT_SECONDS
    return (times.deadline - times.sent) / 1000


def sent_at(body: bytes) -> float:
    """Unix seconds, by the sender's clock. It is 0 if the message does not say."""
    try:
        return _TIMES.decode(body).sent / 1000
    except UNREADABLE:
        return 0


def authenticate(
    incoming: IncomingMessage, sender: Member, issuer: str, now: int
) -> tuple[Member, AnyMessage]:
    """The sender, with the key that it signed with, and the message. Raises InvalidInput."""
    if incoming.bundle:
        sender = _signer_of(incoming.bundle, sender, issuer, now)
    elif (key := sender.key_that_signed(incoming.frame)) is None:
        problem = f"the message is not signed with the key that {sender.address} was enrolled with"
        raise InvalidInput(problem, code="unauthenticated")
    elif key is not sender.key:
        sender = sender._replace(key=key)
    try:
        message: AnyMessage = _MESSAGE.decode(incoming.body)
    except UNREADABLE as error:
        if header_of(incoming.body).v not in (0, VERSION):
            problem = f"this broker speaks only version {VERSION}"
            raise InvalidInput(problem, field="v", code="unsupported_version") from None
        raise InvalidInput(str(error)[:200], source="message", code="malformed") from None
    if message.agent != sender.name or message.instance != incoming.instance:
        problem = f"is {message.address!r}, but the message comes from {sender.address!r}"
        raise InvalidInput(problem, field="agent", code="wrong_agent")
    if message.broker != issuer:
        raise InvalidInput(f"this broker is {issuer}", field="broker", code="malformed")
    if kind_of(message) != incoming.kind:
        raise InvalidInput("differs from the subject", field="type", code="malformed")
    _check_times(message, now)
    return sender, message


def _signer_of(bundle: OpenBundle, sender: Member, issuer: str, now: int) -> Member:
    if bundle.checked is None or bundle.checked[0] != sender:
        try:
            bundle.checked = sender, authenticate(bundle.whole, sender, issuer, now)[0]
        except InvalidInput as error:
            bundle.checked = sender, error
    if isinstance(signer := bundle.checked[1], InvalidInput):
        raise signer
    return signer


def _check_times(message: AnyMessage, now: int) -> None:
    started = message.started if isinstance(message, Negotiate | Authorize) else message.sent
    if not 0 <= message.deadline - message.sent <= _LONGEST:
        problem = f"must lie within {MAX_TIMEOUT_SECONDS} s after `sent`"
        raise InvalidInput(problem, field="deadline", code="malformed")
    ahead = max(started, message.sent) - now
    late = now - min(message.deadline, started + _LONGEST)
    if max(ahead, late) > _SKEW:
        side = f"{ahead // 1000} s early" if ahead > _SKEW else f"{late // 1000} s late"
        problem = (
            f"the message arrived {side}: check the clocks of the agent and of the broker, "
            f"which may differ by {CLOCK_SKEW_SECONDS} s"
        )
        raise InvalidInput(problem, code="clock_skew")
