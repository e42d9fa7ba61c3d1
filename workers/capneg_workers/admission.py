"""Let in only what is well formed, fresh, and signed by the agent whose subject it came on."""

from typing import Final

import msgspec

from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.errors import InvalidInput
from capneg_schemas.messages import (
    CLOCK_SKEW_SECONDS,
    MAX_TIMEOUT_SECONDS,
    VERSION,
    AnyMessage,
    Count,
    Header,
    Negotiate,
    kind_of,
)
from capneg_workers.arrivals import Arrival, OpenBundle
from capneg_workers.registry import Member


class _Times(msgspec.Struct):
    sent: Count
    deadline: Count


_TIMES: Final = msgspec.json.Decoder(_Times)
_HEADER: Final = msgspec.json.Decoder(Header)
_MESSAGE: Final = msgspec.json.Decoder(AnyMessage)
_SKEW: Final = CLOCK_SKEW_SECONDS * 1000
_LONGEST: Final = MAX_TIMEOUT_SECONDS * 1000


def header_of(body: bytes) -> Header:
    try:
        return _HEADER.decode(body)
    except UNREADABLE:
        return Header()


def patience_of(body: bytes) -> float:
    """The seconds that its sender waits for an answer, which needs no two clocks to agree."""
    try:
        times = _TIMES.decode(body)
    except UNREADABLE:
        return MAX_TIMEOUT_SECONDS
    return (times.deadline - times.sent) / 1000


def admit(arrival: Arrival, sender: Member, issuer: str, now: int) -> tuple[Member, AnyMessage]:
    """The sender comes back with the key that it signed with."""
    if arrival.bundle:
        sender = _signer_of(arrival.bundle, sender, issuer, now)
    elif (key := sender.key_that_signed(arrival.frame)) is None:
        problem = f"the message is not signed with the key that {sender.name} was enrolled with"
        raise InvalidInput(problem, code="unauthenticated")
    elif key is not sender.key:
        sender = sender._replace(key=key)
    try:
        message: AnyMessage = _MESSAGE.decode(arrival.body)
    except UNREADABLE as error:
        if header_of(arrival.body).v not in (0, VERSION):
            problem = f"this broker speaks only version {VERSION}"
            raise InvalidInput(problem, field="v", code="unsupported_version") from None
        raise InvalidInput(str(error)[:200], source="message", code="malformed") from None
    if message.agent != sender.name:
        problem = f"is {message.agent!r}, but the message comes from {sender.name!r}"
        raise InvalidInput(problem, field="agent", code="wrong_agent")
    if message.broker != issuer:
        raise InvalidInput(f"this broker is {issuer}", field="broker", code="malformed")
    if kind_of(message) != arrival.kind:
        raise InvalidInput("differs from the subject", field="type", code="malformed")
    _check_times(message, now)
    return sender, message


def _signer_of(bundle: OpenBundle, sender: Member, issuer: str, now: int) -> Member:
    if bundle.checked is None or bundle.checked[0] is not sender:
        try:
            bundle.checked = sender, admit(bundle.whole, sender, issuer, now)[0]
        except InvalidInput as error:
            bundle.checked = sender, error
    if isinstance(signer := bundle.checked[1], InvalidInput):
        raise signer
    return signer


def last_moment(message: Negotiate) -> int:
    """No attempt is recorded after this, when the audit stream still knows the first one's id."""
    return message.started + _LONGEST + _SKEW


def _check_times(message: AnyMessage, now: int) -> None:
    started = message.started if isinstance(message, Negotiate) else message.sent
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
