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


class Actor(Generic[A]):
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
        result: T = await self._exchange((method, arguments, options))
        return result

    async def _exchange(self, order: object) -> Any:
        orders, answers = self._process.stdin, self._process.stdout
        assert orders
        assert answers
        orders.write(_packed(order))
        try:
            result, failure = await _read(answers)
        except asyncio.IncompleteReadError:
            raise RuntimeError("one of the benchmark's processes ended early") from None
        if failure:
            raise RuntimeError(failure)
        return result


@contextlib.asynccontextmanager
async def acting(
    make: Callable[P, Awaitable[A]], *arguments: P.args, **options: P.kwargs
) -> AsyncIterator[Actor[A]]:
    """The object is never closed: its process is killed, or ends when this one does."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __spec__.name),
        env=child_environment(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        actor: Actor[A] = Actor(process)
        await actor._exchange((make, arguments, options))
        yield actor
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _packed(value: object) -> bytes:
    data = pickle.dumps(value)
    return len(data).to_bytes(8) + data


async def _read(pipe: asyncio.StreamReader) -> Any:
    return pickle.loads(await pipe.readexactly(int.from_bytes(await pipe.readexactly(8))))


async def _serve(answers: BinaryIO) -> None:
    orders, loop = asyncio.StreamReader(), asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    made: list[object] = []
    with contextlib.suppress(asyncio.IncompleteReadError, BrokenPipeError):
        while True:
            function, arguments, options = await _read(orders)
            result = failure = None
            try:
                result = await function(*made, *arguments, **options)
            except Exception as error:  # noqa: BLE001 (the caller raises it)
                failure = "".join(traceback.format_exception_only(error)).strip()
            if not made:
                made, result = [result], None
                # As a worker does: a full collection would otherwise walk all that was imported.
                gc.freeze()
            answers.write(_packed((result, failure)))
            answers.flush()
    os._exit(0)


if __name__ == "__main__":
    _answers, sys.stdout = sys.stdout.buffer, sys.stderr
    uvloop.run(_serve(_answers))
