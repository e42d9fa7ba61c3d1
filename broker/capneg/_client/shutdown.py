"""Send the call records that still wait when the process exits.

They go over a new connection on a new event loop, since the guard, its agent and their loop may
all be gone by then. No signal handler is set: signals are the program's to handle.
"""

import asyncio
import atexit
import functools
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, Final, Protocol

SEND_SECONDS: Final = 5
_WARN_SECONDS: Final = 1


class Backlog(Protocol):
    pid: int

    async def send_last(self) -> None: ...

    def warn_of_loss(self) -> None: ...


backlogs: Final[set[Backlog]] = set()
"""The call logs that have unsent records. Each adds and removes itself."""


def send_backlogs() -> None:
    """Block for a bounded time, and warn of what could not be sent."""
    if not (logs := _own_backlogs()):
        return

    async def send_all() -> None:
        await asyncio.gather(*(log.send_last() for log in logs))

    def send() -> None:
        with asyncio.Runner(loop_factory=_ExitLoop) as runner:
            runner.run(send_all())

    def warn() -> None:
        for log in logs:
            log.warn_of_loss()

    _run_for(SEND_SECONDS, send)
    _run_for(_WARN_SECONDS, warn)
    backlogs.difference_update(logs)


atexit.register(send_backlogs)


@functools.cache
def cover_multiprocessing_child(pid: int) -> None:
    """A forked child of `multiprocessing` may skip `atexit`, but it waits for its threads."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize, is_exiting

        # Not before the child's work has returned, as that may itself join every thread.
        if is_exiting():
            _finish_child()
        else:
            Finalize(None, _finish_child, exitpriority=0)


def will_be_killed() -> bool:
    """Whether this process ordinarily ends by a signal, with no chance to send what waits.

    `multiprocessing` ends its daemons so, and a `Pool`'s workers right after their last result.
    A handler would not do: a worker that is stuck in an extension could then not be terminated.
    Nor does one of the program's own, which a worker inherits and which may never reach `atexit`.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.current_process().daemon)


def _finish_child() -> None:
    """Python runs a child's finalizers before it joins its threads, or from 3.13 after."""
    send_backlogs()
    if any(_other_threads()):
        threading.Thread(target=_send_after_other_threads, daemon=False).start()


def _other_threads() -> list[threading.Thread]:
    """Those that keep the process alive, and may still check calls."""
    threads = (each for each in threading.enumerate() if each is not threading.main_thread())
    return [each for each in threads if not each.daemon and each.is_alive()]


def _send_after_other_threads() -> None:
    threading.main_thread().join()
    for thread in _other_threads():
        if thread is not threading.current_thread():
            thread.join()
    send_backlogs()


def _own_backlogs() -> list[Backlog]:
    """A forked child has copies of its parent's logs, which are the parent's to send."""
    return [log for log in backlogs.copy() if log.pid == os.getpid()]


def _run_for(seconds: float, work: Callable[[], None]) -> None:
    """In a thread, which can be abandoned if a DNS look-up or a write to the log blocks."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        # Python 3.12.0 to 3.12.2 start no thread during the exit.
        work()
    else:
        thread.join(seconds)


class _ExitLoop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: int) -> Any:
        # asyncio would use a thread pool, and those take no work once the interpreter exits.
        return socket.getaddrinfo(host, port, **hints)
