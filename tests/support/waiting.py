"""Wait for a condition, never for a fixed time."""

import asyncio
import time

PATIENCE = 30


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


async def eventually(condition):
    """Like `wait_for`, with the event loop left running."""
    return await asyncio.to_thread(wait_for, condition)


async def until(condition, patience=PATIENCE):
    """For a condition that is a coroutine function."""
    async with asyncio.timeout(patience):
        while not (result := await condition()):
            await asyncio.sleep(0.05)
    return result


async def take(events, count):
    async with asyncio.timeout(PATIENCE):
        return [await anext(events) for _ in range(count)]
