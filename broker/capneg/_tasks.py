"""Background tasks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any


async def end(*tasks: "asyncio.Task[Any] | None") -> None:
    """Cancel them and wait. A cancellation that a library swallows is repeated."""
    running = set(filter(None, tasks))
    while running:
        for task in running:
            task.cancel()
        done, running = await asyncio.wait(running, timeout=0.1)
        # Whatever a task failed with on its way out is of no more interest.
        await asyncio.gather(*done, return_exceptions=True)


@contextlib.asynccontextmanager
async def depending_on(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run it while the block lasts. If it fails, so does the block, with the same error."""
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work)
            try:
                yield
            finally:
                await end(task)
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def pause(seconds: float, wake: asyncio.Event) -> None:
    """Sleep, unless or until `wake` is set. It is clear afterwards."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(max(0, seconds)):
            await wake.wait()
    wake.clear()
