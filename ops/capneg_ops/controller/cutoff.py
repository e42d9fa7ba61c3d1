"""Have NATS end the users that were cut off."""

import contextlib
from collections.abc import AsyncIterator

from capneg._nats import Bus
from capneg_ops.admin.control import Control
from capneg_schemas.credentials import ControllerCredentials


@contextlib.asynccontextmanager
async def cutting_off(
    control: Control, bus: Bus, credentials: ControllerCredentials
) -> AsyncIterator[None]:
    yield
