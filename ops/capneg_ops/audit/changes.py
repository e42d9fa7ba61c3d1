"""The log of operators' changes."""

import contextlib
from collections.abc import AsyncIterator, Mapping

from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.operators import Operator
from capneg_workers import Store


@contextlib.asynccontextmanager
async def recording(
    store: Store,
    root: OperatorCredentials,
    author: Operator,
    action: str,
    arguments: Mapping[str, object],
) -> AsyncIterator[None]:
    """The change is made inside."""
    yield
