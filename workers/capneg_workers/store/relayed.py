"""A named operator's connection. It cannot reach JetStream, so the controller relays for it."""

from typing import Any, Final

import msgspec
import nats.errors
from nats.aio.msg import Msg

from capneg._nats import Bus
from capneg_schemas.credentials import RelayedUser
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.operators import from_operator, to_operator

FAILURE: Final = "capneg-failure"
"""The header of a reply that holds a `Failure`."""
NO_RESPONDERS: Final = "capneg-no-responders"
"""The header of the reply to a request that the controller found nobody to relay to."""

_KINDS: Final = (InvalidInput, Unavailable, Denied, Error)


class Failure(msgspec.Struct, frozen=True):
    """An error on its way from the controller."""

    kind: str
    message: str
    attributes: dict[str, str | float | None]

    @classmethod
    def of(cls, error: Error) -> "Failure":
        kind = next(each for each in _KINDS if isinstance(error, each))
        simple = {k: v for k, v in vars(error).items() if isinstance(v, str | float | int | None)}
        return cls(kind.__name__, str(error), simple | {"code": error.code})

    def as_error(self) -> Error:
        error = next((each for each in _KINDS if each.__name__ == self.kind), Error)(self.message)
        vars(error).update(self.attributes)
        return error


def no_controller() -> Unavailable:
    problem = "no `capneg controller` answers, and a named operator needs one; root does not"
    return Unavailable(problem, code="controller_unavailable")


def raise_failure(reply: Msg) -> None:
    if FAILURE in (reply.headers or {}):
        raise msgspec.json.decode(reply.data, type=Failure).as_error()


class RelayedBus(Bus):
    """Sends each message to the controller, with its subject after the operator's own prefix."""

    def __init__(self, user: RelayedUser) -> None:
        super().__init__()
        self.inbox = to_operator(user.operator, user.key)
        self._prefix = from_operator(user.operator, user.key)

    async def publish(
        self,
        subject: str,
        payload: bytes = b"",
        reply: str = "",
        headers: dict[str, str] | None = None,
    ) -> None:
        await super().publish(f"{self._prefix}.{subject}", payload, reply, headers)

    async def request(
        self,
        subject: str,
        payload: bytes = b"",
        timeout: float = 0.5,
        old_style: bool = False,
        headers: dict[str, Any] | None = None,
    ) -> Msg:
        try:
            reply = await super().request(subject, payload, timeout, old_style, headers)
        except nats.errors.NoRespondersError:
            raise no_controller() from None
        raise_failure(reply)
        if NO_RESPONDERS in (reply.headers or {}):
            raise nats.errors.NoRespondersError
        return reply
