"""Event loops on background threads, and the ways between them and other threads.

The threads are daemons, so they never hold up an exit. Once the interpreter finalises they run no
more, and nothing may wait for them. A forked child starts its own.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Final, TypeVar

from capneg_schemas.errors import InvalidInput

T = TypeVar("T")

_loops: Final[dict[tuple[str, int], "_Loop"]] = {}
"""By name and process. A child keeps its parent's: to finalise one would disturb the parent."""


def background_loop(name: str) -> asyncio.AbstractEventLoop:
    """This process's loop of that name, which starts on first use and runs until the exit."""
    key = name, os.getpid()
    if key not in _loops:
        # No lock, as a fork could leave it held.
        if _loops.setdefault(key, loop := _Loop()) is not loop:
            loop.close()
        elif not sys.is_finalizing():
            threading.Thread(target=loop.run_forever, name=f"capneg-{name}", daemon=True).start()
    return _loops[key]


def blocking_loop() -> asyncio.AbstractEventLoop:
    """Where the work of blocking calls is done."""
    return background_loop("blocking")


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def is_background_thread() -> bool:
    return isinstance(running_loop(), _Loop)


def block_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Run it there with this thread's context variables, and wait. Ctrl-C cancels it."""
    if running_loop() is loop:
        work.close()
        problem = (
            "a blocking call on the agent's own event loop would wait for itself: "
            "await the asynchronous call, or make this one from a plain function in a thread"
        )
        raise InvalidInput(problem, code="wrong_loop")
    future = _submit(loop, work)
    try:
        return future.result()
    finally:
        future.cancel()


async def await_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Like `block_on`, from any event loop."""
    if asyncio.get_running_loop() is loop:
        return await work
    return await asyncio.wrap_future(_submit(loop, work))


def _submit(
    loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]
) -> concurrent.futures.Future[T]:
    if sys.is_finalizing():
        work.close()
        problem = "Python is exiting and has stopped the agent's threads: make this call earlier"
        raise InvalidInput(problem, code="not_connected")
    return asyncio.run_coroutine_threadsafe(work, loop)


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, whose pool is small, holds up the exit, and takes no more work
    once the main thread has ended."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Nobody waits any more.
            try:
                future.set_result(work())
            except (StopIteration, SystemExit) as error:
                # An asyncio future refuses the first, and the second would end the loop.
                future.set_exception(RuntimeError(f"the function raised {error!r}"))
            except Exception as error:  # noqa: BLE001 - it is raised in the task that waits
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return await asyncio.wrap_future(future)


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: int) -> Any:
        return await in_thread(partial(socket.getaddrinfo, host, port, **hints))
