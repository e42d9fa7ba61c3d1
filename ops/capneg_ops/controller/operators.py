"""Serve named operators, each within its role."""

import contextlib
from collections.abc import AsyncIterator

from capneg._nats import Bus
from capneg_ops.admin.control import Control


@contextlib.asynccontextmanager
async def serving_operators(control: Control, bus: Bus) -> AsyncIterator[None]:
    yield
