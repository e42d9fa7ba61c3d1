"""Send the call records that still wait when the process exits or gets SIGTERM.

They go over a new connection on a new event loop, since the guard, its agent and their loop may
all be gone by then.
"""

import asyncio
import atexit
import contextlib
import functools
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, Protocol

SEND_SECONDS: Final = 5
_WARN_SECONDS: Final = 1
_POSTPONE_SECONDS: Final = 1


class Backlog(Protocol):
    pid: int

    @property
    def is_locked(self) -> bool: ...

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
        threading.Thread(target=_send_after_other_threads, name="capneg-exit", daemon=False).start()


def _send_after_other_threads() -> None:
    threading.main_thread().join()
    for thread in threading.enumerate():
        if not thread.daemon and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
    send_backlogs()


def cover_sigterm() -> bool:
    """Handle SIGTERM if nothing else does. Returns False off the main thread, which cannot."""
    if threading.get_ident() != threading.main_thread().ident:
        return False
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not _has_native_handler():
        # A subinterpreter can set no handler.
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, _SigtermHandler())
            _keep_handler_from_children()
    return True


class _SigtermHandler:
    """Sends the backlogs, and then lets the signal end the process as it would have."""

    def __init__(self) -> None:
        self._first_signal: float | None = None
        self._is_sending = False

    def __call__(self, *_: object) -> None:
        # A handler that replaced this one may call it. Whether the process ends is then its choice.
        is_installed = signal.getsignal(signal.SIGTERM) is self
        if not is_installed or self._is_sending or self._postpone():
            return
        self._is_sending = True
        try:
            send_backlogs()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    def _postpone(self) -> bool:
        """The interrupted code may hold a log's lock. Let it finish, and signal again."""
        self._first_signal = self._first_signal or time.monotonic()
        is_overdue = time.monotonic() > self._first_signal + _POSTPONE_SECONDS
        if is_overdue or not any(log.is_locked for log in _own_backlogs()):
            return False
        try:
            # Not a daemon, so that the program cannot end first in another way.
            threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGTERM)).start()
        except RuntimeError:
            return False
        return True


def _has_native_handler() -> bool:
    """Python does not see a handler that C code has set, as uWSGI does. Linux lists it."""
    try:
        caught = re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes())
    except OSError:
        return False
    return bool(caught and int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)


@functools.cache
def _keep_handler_from_children() -> None:
    """Give a forked child the default handler back.

    SIGTERM is blocked during the fork, as Python discards a signal that reaches a child early.
    """
    saved = threading.local()

    def block() -> None:
        saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, saved.mask)

    def reset() -> None:
        if isinstance(signal.getsignal(signal.SIGTERM), _SigtermHandler):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    if sys.platform != "win32":
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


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
