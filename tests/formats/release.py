"""One release's fixture, and copies of it that a test may open."""

import contextlib
import json
import shutil
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.expected = json.loads((folder / "expected.json").read_text())

    def unpack(self, archive, folder):
        shutil.unpack_archive(self.folder / f"{archive}.tar.gz", folder, filter="data")
        return folder

    def stack_on(self, folder, nats, redis, worker, dashboard):
        """A copy of the stack's folder that differs only in its ports, as the old may be taken."""
        state = json.loads((self.unpack("stack", folder) / "state.json").read_text())
        old = state["ports"]
        state["ports"] = {"nats": nats, "redis": redis, "workers": [worker], "dashboard": dashboard}
        (folder / "state.json").write_text(json.dumps(state))
        for path in (*folder.rglob("*.creds"), folder / "nats.conf"):
            text = path.read_text().replace(f"127.0.0.1:{old['nats']}", f"127.0.0.1:{nats}")
            path.write_text(text.replace(f"127.0.0.1:{old['redis']}", f"127.0.0.1:{redis}"))
        return folder

    @contextlib.contextmanager
    def in_its_day(self):
        """Set this process's calendar back to when the grants were live.

        It yields the environment that does the same for another process.
        """
        shift, real = self.expected["time"] + 1 - int(time.time()), time.time_ns
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "time_ns", lambda: real() + shift * 10**9)
            patch.setattr(time, "time", lambda: time.time_ns() / 1e9)
            yield {"PYTHONPATH": str(HERE / "clock"), "CLOCK_SHIFT": str(shift)}


def as_then(now, then):
    """`now` without the keys that `then` lacks: a later release may add some."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_then(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return now
