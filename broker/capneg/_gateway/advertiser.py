"""Keep the descriptor of a served MCP server or A2A agent advertised, and up to date."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from capneg._client import Agent
from capneg._tasks import pause
from capneg._upstream import Message
from capneg_schemas.errors import Error

_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 5.0

_T = TypeVar("_T")

_log = logging.getLogger("capneg")


async def keep_advertised(
    agent: Agent,
    advertised: Message,
    describe: Callable[[], Awaitable[Message]],
    seconds: float,
    wake: asyncio.Event,
) -> None:
    """Describe the upstream at that interval, or when woken, and advertise each change.

    Only one description is under way at a time, however often `wake` is set.
    """
    last: Message | None = advertised

    async def refresh() -> bool:
        nonlocal last
        if (descriptor := await describe()) == last:
            return False
        last = None  # If the broker's reply is lost, we do not know which one it holds.
        await agent.advertise(descriptor)
        last = descriptor
        _log.info("the upstream has changed, and is advertised anew")
        return True

    rest = _FIRST_PAUSE
    while True:
        await pause(seconds, wake)
        has_changed = await keep_trying(refresh, Error)
        # Back off while it is woken again and again with nothing changed.
        rest = _FIRST_PAUSE if has_changed else min(2 * rest, seconds)
        await asyncio.sleep(rest)
        if not wake.is_set():
            rest = _FIRST_PAUSE


async def keep_trying(work: Callable[[], Awaitable[_T]], temporary: type[Error]) -> _T:
    """Repeat the work for as long as it raises that error. Each new cause is logged once."""
    wait, logged = _FIRST_PAUSE, set[str]()
    while True:
        try:
            return await work()
        except temporary as error:
            if str(error) not in logged:
                _log.warning("%s; trying again", error)
            logged = {str(error)}
        await asyncio.sleep(wait * random.uniform(0.5, 1))
        wait = min(2 * wait, _LONGEST_PAUSE)
