"""An incoming message, and its authentication.

A message is accepted only if it is well formed, fresh, and has the signature or the MAC of the
agent whose subject it came on.
"""

from collections.abc import Mapping
from typing import Final

import msgspec

from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import InvalidInput
from capneg_schemas.signing import MacKey
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    MAX_TIMEOUT_SECONDS,
    SIGNED_KINDS,
    VERSION,
    AnyMessage,
    Authorize,
    Count,
    Header,
    Message,
    Negotiate,
    kind_of,
)
from capneg_workers.store.keys import Keyring
from capneg_workers.store.registry import Member


class _Times(msgspec.Struct):
    sent: Count
    deadline: Count


_TIMES: Final = msgspec.json.Decoder(_Times)
_HEADER: Final = msgspec.json.Decoder(Header)
_MESSAGE: Final = msgspec.json.Decoder(AnyMessage)
_REPEATED: Final = (Negotiate, Authorize)
_SKEW: Final = CLOCK_SKEW_SECONDS * 1000
_LONGEST: Final = MAX_TIMEOUT_SECONDS * 1000


class IncomingMessage(msgspec.Struct):
    """`agent`, `instance` and `kind` come from its subject. `authenticate` sets the last two."""

    agent: str
    instance: str | None
    kind: str
    reply: str
    frame: bytes
    body: bytes
    headers: Mapping[str, str]
    identity: tuple[str, bytes]
    """The same for every copy of it: the sender, and enough of the signature or the MAC."""
    reply_key: MacKey | None = None
    """Without one, the reply is signed."""
    message: Message | None = None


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
    incoming: IncomingMessage, sender: Member, keyring: Keyring, issuer: str, now: int
) -> tuple[Member, AnyMessage]:
    """The sender, with the key that it used, and the message. Raises InvalidInput."""
    if (made := sender.key_that_made(incoming.frame, keyring)) is None:
        problem = f"the message is not signed with the key that {sender.address} was enrolled with"
        raise InvalidInput(problem, code="unauthenticated")
    key, reply_key = made
    if reply_key and incoming.kind in SIGNED_KINDS:
        problem = f"a {incoming.kind} message needs a signature, and has a MAC"
        raise InvalidInput(problem, code="unauthenticated")
    incoming.reply_key = reply_key
    if key is not sender.key:
        sender = sender._replace(key=key)
    try:
        message: AnyMessage = _MESSAGE.decode(incoming.body)
    except UNREADABLE as error:
        if header_of(incoming.body).v not in (0, VERSION):
            problem = f"this broker speaks only version {VERSION}"
            raise InvalidInput(problem, field="v", code="unsupported_version") from None
        raise InvalidInput(str(error)[:200], source="message", code="malformed") from None
    incoming.message = message
    if message.agent != sender.name or message.instance != incoming.instance:
        problem = f"is {message.address!r}, but the message comes from {sender.address!r}"
        raise InvalidInput(problem, field="agent", code="wrong_agent")
    if message.broker != issuer:
        raise InvalidInput(f"this broker is {issuer}", field="broker", code="malformed")
    if kind_of(message) != incoming.kind:
        raise InvalidInput("differs from the subject", field="type", code="malformed")
    _check_times(message, now)
    return sender, message


def _check_times(message: AnyMessage, now: int) -> None:
    started = message.started if isinstance(message, _REPEATED) else message.sent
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
