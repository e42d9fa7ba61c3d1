"""Set up a command's process: its logging, its event loop and the signals that stop it.

`capneg --help` loads this module, so asyncio and logging are imported only where they are used.
"""

import gc
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Final, TypeVar

T = TypeVar("T")

STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_USUAL_GC_THRESHOLD: Final = 700


def show_warnings() -> None:
    """Print logged warnings on standard error, unless a service sets up logging of its own."""
    import logging

    class WarningLines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print(f"capneg: warning: {record.getMessage()}", file=sys.stderr)

    logging.lastResort = WarningLines(logging.WARNING)
    # asyncio warns whenever a connection ends that nats-py had upgraded to TLS.
    logging.getLogger("asyncio").setLevel(logging.ERROR)


def start_logging() -> None:
    import logging

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("capneg").setLevel(logging.INFO)


def on_stop_signal(action: Callable[[], object]) -> None:
    import asyncio

    for number in STOP_SIGNALS:
        # `nohup` ignores the hang-up, and that must hold.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, action)


async def until_stopped(work: Coroutine[Any, Any, None]) -> bool:
    """Returns whether the work ran to its end. A second signal does not cut its clean-up short."""
    import asyncio

    task = asyncio.create_task(work)
    on_stop_signal(lambda: task.cancelling() or task.cancel())
    # The work has imported what it needs by its first pause. Collect as usual from then on.
    await asyncio.sleep(0)
    gc.freeze()
    gc.set_threshold(_USUAL_GC_THRESHOLD)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return not task.cancelled()


async def terminated() -> None:
    """Wait for SIGTERM, within `until_stopped`. From then on it stops the work like any signal."""
    import asyncio

    loop, task, heard = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()

    def on_signal() -> None:
        if heard.is_set() and task and not task.cancelling():
            task.cancel()
        heard.set()

    loop.add_signal_handler(signal.SIGTERM, on_signal)
    await heard.wait()


def run_async(work: Coroutine[Any, Any, T]) -> T:
    import asyncio

    return asyncio.run(work)


def run_until_stopped(work: Coroutine[Any, Any, None]) -> bool:
    """Returns False if a signal cancelled the work."""
    return run_async(until_stopped(work))
