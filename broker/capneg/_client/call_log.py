"""Send a guard's checks to the audit in batches, off the caller's path, and count what is lost."""

import asyncio
import contextlib
import logging
import os
import secrets
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from capneg._client import shutdown
from capneg._client.channel import Channel
from capneg._client.retry import with_retries
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.wire import MAX_CALLS, CallRecord, Done, Report

MOST_ITEMS: Final = 16
LONGEST_ITEM: Final = 1024
"""A record is cut to these bounds, so one that reaches them may lack something."""

_MAX_WAITING: Final = 50_000
_INTERVAL_SECONDS: Final = 0.5
_BATCH_CHARACTERS: Final = 100_000
_CLOSING_SECONDS: Final = 2

_log = logging.getLogger("capneg")


class CheckedCall(NamedTuple):
    """A check as it happened. It becomes a record later, off the caller's path."""

    time: float
    grant_id: str | None
    caller: object
    items: Iterable[tuple[str, object]]
    denial: str | None
    observed: bool


class CallLog:
    """Any thread may `add` to it. While it has unsent records, it is in `shutdown.backlogs`."""

    def __init__(self, channel: Channel) -> None:
        # The log can outlive the guard and its event loop, so it keeps no open connection.
        self._unopened = channel.unopened_copy()
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._waiting: deque[CheckedCall] = deque()
        self.lost = 0
        self._lost_reported = 0
        self._batch: dict[str, Any] | None = None
        shutdown.cover_multiprocessing_child(self.pid)

    @property
    def waiting(self) -> int:
        batch = self._batch
        return len(self._waiting) + (len(batch["calls"]) if batch else 0)

    def add(self, checked: CheckedCall) -> None:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(checked)
        else:
            with self._lock:
                self.lost += 1
        shutdown.backlogs.add(self)

    async def keep_sending(self, channel: Channel) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            with contextlib.suppress(Error):
                await self._send_all(channel)

    async def flush(self, channel: Channel) -> None:
        """Send what waits. What cannot be sent within a short time is left for the exit."""
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self._send_all(channel)

    async def send_last(self) -> None:
        channel = self._unopened.unopened_copy()
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(shutdown.SEND_SECONDS):
                await channel.open()
                await with_retries(lambda _: self._send_all(channel), shutdown.SEND_SECONDS)
        await channel.close()

    def warn_of_loss(self) -> None:
        if count := self.waiting + self.lost - self._lost_reported:
            _log.warning("%s could not send %d of its call records", self._unopened.name, count)

    async def _send_all(self, channel: Channel) -> None:
        """A batch that was not acknowledged is sent again under the same key, so it counts once,
        even if the exit and an event loop in another thread both send it."""
        while batch := self._current_batch():
            try:
                await channel.ask(Report, Done, 2, **batch)
            except Unavailable:
                raise
            except Error as error:
                self._settle(batch, is_stored=False)
                # After a fault of this batch alone, the next one goes at once and reports the loss.
                if error.code != "malformed" or not batch["calls"]:
                    raise
            else:
                self._settle(batch, is_stored=True)

    def _current_batch(self) -> dict[str, Any] | None:
        with self._lock:
            if not self._has_unsent():
                shutdown.backlogs.discard(self)
                # `add` takes no lock, so it may have run since the last look.
                if not self._has_unsent():
                    return None
                shutdown.backlogs.add(self)
            self._batch = self._batch or self._next_batch()
            return self._batch

    def _has_unsent(self) -> bool:
        return bool(self._batch or self._waiting or self.lost > self._lost_reported)

    def _settle(self, batch: dict[str, Any], *, is_stored: bool) -> None:
        with self._lock:
            if self._batch is batch:
                self._batch = None
                if is_stored:
                    self._lost_reported += batch["lost"]
                else:
                    self.lost += len(batch["calls"])

    def _next_batch(self) -> dict[str, Any]:
        calls: list[CallRecord] = []
        characters = 0
        while self._waiting and len(calls) < MAX_CALLS and characters < _BATCH_CHARACTERS:
            calls.append(_record_of(self._waiting.popleft()))
            characters += sum(map(len, calls[-1].items))
        lost = self.lost - self._lost_reported
        return {"key": secrets.token_urlsafe(16), "calls": tuple(calls), "lost": lost}


def _record_of(checked: CheckedCall) -> CallRecord:
    items = [_clip(f"{kind}:{item}", LONGEST_ITEM) for kind, item in checked.items][:MOST_ITEMS]
    caller = None if checked.caller is None else _name_of(checked.caller)
    millis = int(checked.time * 1000)
    return CallRecord(
        millis, checked.grant_id, caller, tuple(items), checked.denial, checked.observed
    )


def _name_of(caller: object) -> str:
    # `str` of an arbitrary object could raise, which would end the task that sends.
    return _clip(caller if isinstance(caller, str) else f"<{type(caller).__name__}>", 128)


def _clip(text: str, length: int) -> str:
    return text[:length].encode(errors="replace").decode()
