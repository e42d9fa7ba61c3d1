"""What the commands that run until a signal have in common."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
from typing import Any


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("capneg").setLevel(logging.INFO)


def on_stop_signal(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # `nohup` ignores the hang-up, and that must hold.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, action)


async def until_stopped(work: Coroutine[Any, Any, None]) -> bool:
    """Returns whether the work ran to its end. A second signal does not cut its clean-up short."""
    task = asyncio.create_task(work)
    on_stop_signal(lambda: task.cancelling() or task.cancel())
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return not task.cancelled()
