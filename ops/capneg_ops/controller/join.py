"""The join route, which trades a platform's token for an instance's credentials."""

import contextlib
from collections.abc import AsyncIterator

from capneg._gateway import Listener
from capneg_ops.admin.control import Control


@contextlib.asynccontextmanager
async def serving_join(control: Control, listener: Listener) -> AsyncIterator[None]:
    yield
