"""A controller's life. It keeps no state of its own, so any number can run."""

import contextlib
from collections.abc import AsyncIterator

from capneg._gateway import Listener
from capneg._nats import Bus
from capneg._tasks import depending_on
from capneg_ops.admin.control import Control
from capneg_ops.admin.operators import adopt_operator
from capneg_ops.controller.cutoff import cutting_off
from capneg_ops.controller.gateways import serving_gateways
from capneg_ops.controller.join import serving_join
from capneg_ops.controller.leaders import keep_leaders_spread
from capneg_ops.controller.operators import serving_operators
from capneg_schemas.credentials import ControllerCredentials
from capneg_workers import open_store

_INBOX = "capneg-controller-inbox"


@contextlib.asynccontextmanager
async def serving_controller(
    credentials: ControllerCredentials, listener: Listener
) -> AsyncIterator[tuple[Bus, ...]]:
    """Yields its connections. It is of no use once NATS has closed one for good."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        store = await enter(open_store(credentials.root.store, "capneg-controller"))
        control, bus = Control(store, credentials.root), Bus()
        await bus.open(credentials.bus, name="capneg-controller", inbox=_INBOX)
        stack.push_async_callback(bus.shut)
        await enter(cutting_off(control, credentials))
        for record in credentials.operators:
            await adopt_operator(control, record)
        await enter(serving_operators(control, bus))
        await enter(serving_gateways(control, bus))
        await enter(serving_join(control, listener))
        await enter(depending_on(keep_leaders_spread(store)))
        yield store.bus, bus
