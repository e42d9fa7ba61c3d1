"""How a named operator has the controller make a change: the keys, the order and its answer.

The controller answers with an empty message every second while it works. Then comes a failure, or
the result in as many parts as NATS needs.
"""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

import msgspec
import nats.errors
from nats.js.api import Header

from capneg._nats import Bus
from capneg_ops.admin.changes import Change
from capneg_schemas.documents import AGENT_NAME
from capneg_schemas.encoding import UNREADABLE, encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.operators import Operator, OperatorRecord, Order
from capneg_schemas.signing import PrivateKey, to_base64
from capneg_workers import ACCESS, STORE_TIMEOUT_SECONDS, Store, no_controller, raise_failure

ORDER: Final = "order"
WHO_AM_I: Final = "whoami"
"""These two follow the operator's prefix in a subject."""
PARTS_LEFT: Final = "capneg-parts-left"
HEARTBEAT_SECONDS: Final = 1

_SILENCE_SECONDS: Final = 10 * HEARTBEAT_SECONDS
_TOKEN: Final = re.compile(rf"({AGENT_NAME})\.([\w-]{{43}})", re.ASCII)


class Signer(NamedTuple):
    operator: str
    key: PrivateKey

    @classmethod
    def of_token(cls, token: str) -> "Signer | None":
        with contextlib.suppress(ValueError):
            if found := _TOKEN.fullmatch(token):
                return cls(found[1], PrivateKey(found[2]))
        return None

    @property
    def token_key(self) -> PrivateKey:
        """A browser holds this one, so the operator's own key does not follow from it."""
        return PrivateKey(to_base64(self.key.derive_secret("dashboard-token")))

    @property
    def token(self) -> str:
        return f"{self.operator}.{self.token_key.seed}"

    def order(self, issuer: str, action: str, arguments: Mapping[str, object]) -> bytes:
        given, now = msgspec.Raw(encode(arguments)), int(time.time())
        order = Order(issuer, self.operator, secrets.token_hex(16), now, action, given)
        return self.key.frame("order", order)


def operator_key(name: str) -> str:
    return f"operator.{name}"


async def find_operator(store: Store, name: str) -> OperatorRecord | None:
    record, _ = await store.load(ACCESS, operator_key(name), OperatorRecord)
    return record if record and record.removed_at is None else None


async def who_am_i(bus: Bus) -> Operator:
    try:
        reply = await bus.request(WHO_AM_I, b"", 2 * STORE_TIMEOUT_SECONDS)
    except (OSError, nats.errors.Error):
        raise no_controller() from None
    return msgspec.json.decode(reply.data, type=Operator)


async def send_order(bus: Bus, change: Change, order: bytes) -> Any:
    bus.check_size(order, change.action)
    parts: list[bytes] = []
    with _unanswered(change):
        inbox = await bus.subscribe(bus.new_inbox())
        try:
            await bus.publish(ORDER, order, inbox.subject)
            while True:
                reply = await inbox.next_msg(_SILENCE_SECONDS)
                headers = reply.headers or {}
                if headers.get(Header.STATUS) == "503":
                    raise no_controller()
                raise_failure(reply)
                parts += [reply.data] if reply.data else []
                if headers.get(PARTS_LEFT) == "0":
                    return change.read_result(b"".join(parts))
        finally:
            with contextlib.suppress(OSError, nats.errors.Error):
                await inbox.unsubscribe()


@contextlib.contextmanager
def _unanswered(change: Change) -> Iterator[None]:
    try:
        yield
    except (OSError, nats.errors.Error, *UNREADABLE) as error:
        problem = (
            f"the controller's answer to {change.action} did not arrive; "
            "`capneg audit changes` shows whether it was made"
        )
        raise Unavailable(problem, code="controller_unavailable") from error
