"""A real `capneg up`, which restarts its children itself."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

from capneg_ops.jetstream import update_stream
from capneg_workers import DECISIONS
from tests.faults.rig import CannotRun, Layout, Rig
from tests.faults.workload import POLICY
from tests.support.processes import CAPNEG, background, is_running
from tests.support.stack import Stack
from tests.support.waiting import eventually

_MOUNTING = 'mount -t tmpfs -o size=256m small "$0" && exec "$@"'


class UpRig(Rig):
    """A small disk is mounted for `up` alone, and others reach it through that process's root."""

    def __init__(self, folder, closing, layout, records):
        super().__init__(folder, closing, layout, records)
        self.log = folder / "up.log"
        (disk := folder / "disk").mkdir()
        self.own_folder = disk / "stack"
        """As `up` names it."""
        self._on_disk = _on_a_small_disk(disk) if layout.has_small_disk else []

    async def start(self):
        await self.restart_all()
        # Its own archiver begins at half of a stream's cap.
        await self.on_store(partial(update_stream, stream=DECISIONS, max_msgs=2 * self._records))

    async def restart_all(self):
        self.log.touch()
        (policy := self.folder / "policy.json").write_text(json.dumps(POLICY))
        words = [CAPNEG, "up", "--dir", self.own_folder, "--policy", policy]
        words += ["--workers", self._layout.workers]
        before = self.log.read_text().count("capneg is up")
        up = self._closing.enter_context(background([*self._on_disk, *words], self.log))
        await eventually(
            lambda: up.poll() is not None or self.log.read_text().count("capneg is up") > before
        )
        assert up.poll() is None, self.log.read_text()
        seen = Path(f"/proc/{up.pid}/root{self.own_folder}") if self._on_disk else self.own_folder
        self.stack, self.data = Stack(seen, up, self.log), seen / "data"
        self.nats_url = self.stack.info["nats_url"]

    def url_for(self, *_):
        return self.nats_url

    @property
    def nats_pid(self):
        return self.stack.info["pids"]["nats"]

    async def kill_all(self):
        pids = [self.stack.process.pid, *self.stack.pids]
        # Stopped first, or a child would hear of its parent's death and end cleanly.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in reversed(pids):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        await asyncio.to_thread(self.stack.process.wait)
        await eventually(lambda: not any(map(is_running, pids)))

    def logs(self):
        logs = self.log, *(self.stack.folder / "logs").glob("*.log")
        return "".join(log.read_text(errors="replace") for log in logs)


def _on_a_small_disk(folder):
    """The words that go before a command."""
    words = ["unshare", "-rm", "sh", "-c", _MOUNTING, str(folder)]
    if not shutil.which("unshare"):
        raise CannotRun("a small disk needs Linux's `unshare`")
    tried = subprocess.run([*words, "true"], capture_output=True, text=True, check=False)
    if tried.returncode:
        raise CannotRun(f"a small disk needs a tmpfs in a user namespace: {tried.stderr.strip()}")
    return words


UP = Layout(rig=UpRig)
SMALL_DISK = Layout(rig=UpRig, has_small_disk=True)
