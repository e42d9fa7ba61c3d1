"""Run the `capneg` command in this process, which spares it the imports of a new one."""

import contextlib
import io
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from subprocess import CompletedProcess
from unittest import mock

from capneg_ops.cli import main


def command(*arguments, code=0, input=""):  # noqa: A002 - as in `subprocess.run`
    """Like `processes.cli`. What needs signals, pipes or an environment of its own uses that."""
    words, out, err = list(map(str, arguments)), io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(input.encode()))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        _logging_to(err),
        # A command starts an event loop, and the test may be running one.
        ThreadPoolExecutor(1) as thread,
    ):
        for name in [name for name in os.environ if name.startswith("CAPNEG_")]:
            del os.environ[name]
        status = thread.submit(main, words).result()
    result = CompletedProcess(words, status, out.getvalue(), err.getvalue())
    assert status == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextlib.contextmanager
def _logging_to(stream):
    """pytest's own handlers would keep warnings and logged tracebacks from standard error."""
    handler = logging.StreamHandler(stream)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
