"""Admit the bearer of a token to one gateway."""

import contextlib
from collections.abc import AsyncIterator

from capneg._nats import Bus
from capneg_ops.admin.control import Control


@contextlib.asynccontextmanager
async def serving_gateways(control: Control, bus: Bus) -> AsyncIterator[None]:
    yield
