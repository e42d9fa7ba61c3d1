"""Run the `capneg` command as a user does."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
CAPNEG = Path(sys.executable).with_name("capneg")


def environment(extra=None):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("CAPNEG_")}
    # Hundreds of processes start here, and each would compile the package anew.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return inherited | (extra or {})


def cli(*arguments, code=0, env=None, program=CAPNEG, **options):
    result = subprocess.run(
        [program, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment(env),
        timeout=4 * PATIENCE,
        check=False,
        **options,
    )
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextlib.contextmanager
def background(command, log, env=None, cwd=None):
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=environment(env), cwd=cwd
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def is_running(pid):
    try:
        os.kill(pid, 0)
        # An orphan that has ended stays listed until something reaps it.
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False
