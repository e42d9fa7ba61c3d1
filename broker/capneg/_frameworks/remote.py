"""A grant's or a lease's tools, in the form that any framework can take."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, Final, Generic, TypeVar, overload

from capneg._blocking import Blocking, SyncGrant, SyncLease, run_async, run_blocking
from capneg._client import Grant, Lease, Tool
from capneg._frameworks.enforcer import as_text
from capneg._threads import block_on, blocking_loop
from capneg_schemas.encoding import encode
from capneg_schemas.errors import CallFailed, Error, InvalidInput

_NAME: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
"""What the models' APIs all accept."""
_MOST_STREAMED_BYTES: Final = 1 << 20
_STALLED_SECONDS: Final = 10

T = TypeVar("T")
Source = Grant | Lease | SyncGrant | SyncLease


class ToolError(Exception):
    """Its message is for the model."""


class RemoteTool:
    def __init__(self, source: Source, tool: Tool, prefix: str, options: dict[str, Any]) -> None:
        self.name = _portable(prefix + tool.name)
        self.description = tool.description or tool.name
        self.schema = {"type": "object", "properties": {}} | dict(tool.input_schema or {})
        self._source: Any = source
        self._tool = tool
        self._options = options

    async def call(self, arguments: dict[str, Any]) -> str:
        """The result, as JSON unless it is text. Raises `ToolError`."""
        try:
            return await run_async(self._source, lambda it: self._call(it, arguments))
        except Error as error:
            raise ToolError(as_text(error)) from error

    def call_sync(self, arguments: dict[str, Any]) -> str:
        if not isinstance(self._source, Blocking):
            block_on(blocking_loop(), _require_running_loop(self._source))
        try:
            return run_blocking(self._source, lambda it: self._call(it, arguments))
        except Error as error:
            raise ToolError(as_text(error)) from error

    async def _call(self, source: Grant | Lease, arguments: dict[str, Any]) -> str:
        if not self._tool.streams:
            result = await source.call(self._tool.name, arguments, **self._options)
            return result if isinstance(result, str) else encode(result).decode()
        items, size = [], 0
        stream = source.stream(self._tool.name, arguments, **self._options)
        async with contextlib.aclosing(stream):
            async for item in stream:
                if (size := size + len(encode(item))) > _MOST_STREAMED_BYTES:
                    problem = "the tool's stream passed 1 MiB, and was cancelled"
                    raise CallFailed(problem, code="too_large")
                items.append(item)
        return encode(items).decode()


class ToolFactory(Generic[T]):
    """An adapter's `tools`. `convert` makes the framework's tool."""

    def __init__(self, convert: Callable[[RemoteTool], T]) -> None:
        self._convert = convert

    @overload
    def __call__(
        self, grant: Grant | Lease, *, prefix: str = "", timeout: float = ..., wait: float = ...
    ) -> Awaitable[list[T]]: ...
    @overload
    def __call__(
        self,
        grant: SyncGrant | SyncLease,
        *,
        prefix: str = "",
        timeout: float = ...,
        wait: float = ...,
    ) -> list[T]: ...
    def __call__(
        self, grant: Source, *, prefix: str = "", timeout: float | None = None, wait: float = 0
    ) -> Awaitable[list[T]] | list[T]:
        """The tools that the grant covers. Await it, unless the grant is of `connect_sync`.

        `prefix` goes before each name. `timeout` and `wait` are those of `Grant.call`.
        """
        if not isinstance(grant, Source):
            raise InvalidInput("must be a grant or a lease", field="grant")
        options = {"wait": wait} | ({} if timeout is None else {"timeout": timeout})
        source: Any = grant

        async def listed(it: Grant | Lease) -> list[T]:
            found = await it.tools()
            return [self._convert(RemoteTool(grant, each, prefix, options)) for each in found]

        if isinstance(grant, Blocking):
            return run_blocking(source, listed)
        return run_async(source, listed)


async def _require_running_loop(source: Any) -> None:
    """A framework runs a blocking tool in a thread, while the grant's own loop may wait for it."""
    try:
        async with asyncio.timeout(_STALLED_SECONDS):
            await run_async(source, lambda _: asyncio.sleep(0))
    except TimeoutError:
        problem = "the grant's event loop is blocked: await the run, or use capneg.connect_sync"
        raise InvalidInput(problem, code="wrong_loop") from None


def _portable(name: str) -> str:
    """A name that has to change gets a digest of the old one, so that no two become one."""
    if _NAME.fullmatch(name):
        return name
    stem = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)[:55]
    return f"{stem}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
