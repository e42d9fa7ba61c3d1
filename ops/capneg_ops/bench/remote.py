"""An object in a process of its own, on uvloop, so that its CPU time and its stalls are its own."""

import asyncio
import contextlib
import gc
import os
import pickle
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, BinaryIO, Concatenate, Generic, ParamSpec, TypeVar

import uvloop

from capneg._environment import child_environment

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


class RemoteObject(Generic[A]):
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self.pid = process.pid

    async def call(
        self,
        method: Callable[Concatenate[A, P], Awaitable[T]],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> T:
        """One call at a time."""
        result: T = await self.exchange((method, arguments, options))
        return result

    async def exchange(self, request: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        requests.write(_packed(request))
        try:
            result, failure = await _read(replies)
        except asyncio.IncompleteReadError:
            raise RuntimeError("one of the benchmark's processes ended early") from None
        if failure:
            raise RuntimeError(failure)
        return result


@contextlib.asynccontextmanager
async def in_subprocess(
    make: Callable[P, Awaitable[A]], *arguments: P.args, **options: P.kwargs
) -> AsyncIterator[RemoteObject[A]]:
    """The object is never closed: its process is killed, or ends when this one does."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __spec__.name),
        env=child_environment(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        remote: RemoteObject[A] = RemoteObject(process)
        await remote.exchange((make, arguments, options))
        yield remote
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _packed(value: object) -> bytes:
    data = pickle.dumps(value)
    return len(data).to_bytes(8) + data


async def _read(pipe: asyncio.StreamReader) -> Any:
    return pickle.loads(await pipe.readexactly(int.from_bytes(await pipe.readexactly(8))))


async def _serve(replies: BinaryIO) -> None:
    requests, loop = asyncio.StreamReader(), asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(requests), sys.stdin)
    made: list[object] = []
    with contextlib.suppress(asyncio.IncompleteReadError, BrokenPipeError):
        while True:
            function, arguments, options = await _read(requests)
            result = failure = None
            try:
                result = await function(*made, *arguments, **options)
            except Exception as error:  # noqa: BLE001 (the caller raises it)
                failure = "".join(traceback.format_exception_only(error)).strip()
            if not made:
                made, result = [result], None
                # As a worker does: a full collection would otherwise walk all that was imported.
                gc.freeze()
            replies.write(_packed((result, failure)))
            replies.flush()
    os._exit(0)


if __name__ == "__main__":
    _replies, sys.stdout = sys.stdout.buffer, sys.stderr
    uvloop.run(_serve(_replies))
