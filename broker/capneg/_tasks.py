"""Background tasks."""

import asyncio
import contextlib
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


async def pause(seconds: float, wake: asyncio.Event) -> None:
    """Sleep, unless or until `wake` is set. It is clear afterwards."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(max(0, seconds)):
            await wake.wait()
    wake.clear()
