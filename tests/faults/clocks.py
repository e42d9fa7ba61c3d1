"""A wall clock for each party, which can be set wrong while the others stay right.

Run as a program, it is the `capneg` command with a clock that signals move.
"""

import contextlib
import signal
import sys
import time
from contextvars import ContextVar
from unittest import mock

MINUTE = 60
STEP_SIGNALS = {MINUTE: signal.SIGUSR1, -MINUTE: signal.SIGUSR2}

_true_nanos = time.time_ns


class Clock:
    offset = 0

    @contextlib.contextmanager
    def applied(self):
        """For the code inside, and for every task that it starts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def wrong_by(self, seconds):
        self.offset = seconds
        try:
            with mock.patch.multiple(time, time=lambda: _nanos() / 1e9, time_ns=_nanos):
                yield
        finally:
            self.offset = 0


_MACHINE = Clock()
_current = ContextVar("clock", default=_MACHINE)


def _nanos():
    return _true_nanos() + _current.get().offset * 10**9


def _run_capneg():
    def step(number, _):
        _MACHINE.offset += next(by for by, each in STEP_SIGNALS.items() if each == number)

    for number in STEP_SIGNALS.values():
        signal.signal(number, step)
    with _MACHINE.wrong_by(0):
        from capneg_ops.cli import main

        return main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(_run_capneg())
