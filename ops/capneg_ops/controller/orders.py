"""Check a named operator's order, and make its change under that name."""

import importlib
import pkgutil
import time
from typing import Final

import msgspec

from capneg_ops import admin
from capneg_ops.admin.changes import CHANGES
from capneg_ops.admin.control import Control
from capneg_ops.admin.orders import find_operator
from capneg_schemas.encoding import UNREADABLE, Stored, encode
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.operators import Operator, Order
from capneg_schemas.signing import PublicKey, body_of
from capneg_workers import RECEIPTS, Store

FRESH_SECONDS: Final = 60
"""Either way. An order's receipt is kept for longer than twice this."""


def load_changes() -> None:
    """A change is known once its module is loaded."""
    for module in pkgutil.iter_modules(admin.__path__, f"{admin.__name__}."):
        importlib.import_module(module.name)


async def carry_out(root: Control, frame: bytes) -> bytes:
    """The author is whoever signed it, who need not be who sent it: a dashboard sends others'."""
    try:
        order = msgspec.json.decode(body_of(frame), type=Order)
    except UNREADABLE as error:
        raise InvalidInput(str(error)[:200], source="the order") from None
    author = await _author(root.store, order, frame)
    if order.issuer != root.credentials.broker.issuer:
        raise InvalidInput("the order is for another broker", code="unauthenticated")
    if abs(skew := time.time() - order.time) > FRESH_SECONDS:
        problem = f"the order's time is {abs(skew):,.0f} s from the controller's; check the clocks"
        raise InvalidInput(problem, code="expired")
    if (change := CHANGES.get(order.action)) is None:
        raise InvalidInput(f"the controller knows no change {order.action!r}; upgrade it")
    control = Control(root.store, root.credentials, author)
    await control.authorize(change, lambda: change.read_arguments(bytes(order.arguments)))
    arguments = change.read_arguments(bytes(order.arguments))
    if not await root.store.swap(RECEIPTS, f"order.{order.id}", Stored(), 0):
        raise Denied("the order has been used already", code="replayed")
    return encode(await control.perform(change, arguments))


async def _author(store: Store, order: Order, frame: bytes) -> Operator:
    if record := await find_operator(store, order.operator):
        for key, through in ((record.key, ""), (record.token_key, "dashboard")):
            if PublicKey(key).has_signed("order", frame):
                return Operator(record.name, record.role, through)
    problem = f"the order is not signed with a current key of the operator {order.operator}"
    raise InvalidInput(problem, code="unauthenticated")
