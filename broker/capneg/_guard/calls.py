"""Send a guard's checks to the audit in batches, off the caller's path, and count what is lost."""

import asyncio
import contextlib
import logging
import os
import secrets
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any, Final

from capneg._client.channel import Channel
from capneg._client.retry import with_retries
from capneg._guard import shutdown
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.messages import MAX_CALLS, Call, Report
from capneg_schemas.replies import Done

Checked = tuple[float, str | None, object, Iterable[tuple[str, object]], str | None, bool]
"""The time, the grant's id, the caller, the items, the code of the denial, and `Call.observed`."""

MOST_ITEMS: Final = 16
LONGEST_ITEM: Final = 1024
"""A record is cut to these bounds, so one that reaches them may lack something."""

_MOST_WAITING: Final = 50_000
_INTERVAL_SECONDS: Final = 0.5
_BATCH_CHARACTERS: Final = 100_000
_CLOSING_SECONDS: Final = 2

_log = logging.getLogger("capneg")


class CallLog:
    """`spare` is an unopened channel, for the exit. A log keeps no open one, as it outlives the
    guard and its event loop for as long as it has records."""

    def __init__(self, spare: Channel) -> None:
        self._spare = spare
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._waiting: deque[Checked] = deque()
        self.lost = 0
        self._lost_told = 0
        self._batch: dict[str, Any] | None = None
        shutdown.cover_multiprocessing_child(self.pid)
        self._has_covered_sigterm = shutdown.cover_sigterm()

    @property
    def is_locked(self) -> bool:
        return self._lock.locked()

    @property
    def is_all_sent(self) -> bool:
        return self not in shutdown.backlogs

    @property
    def waiting(self) -> int:
        batch = self._batch
        return len(self._waiting) + (len(batch["calls"]) if batch else 0)

    def note(self, checked: Checked) -> None:
        if not self._has_covered_sigterm:
            self._has_covered_sigterm = shutdown.cover_sigterm()
        if len(self._waiting) < _MOST_WAITING:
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
        """What it cannot send soon waits for the exit."""
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self._send_all(channel)

    async def send_last(self) -> None:
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(shutdown.SEND_SECONDS):
                await self._spare.open()
                await with_retries(lambda _: self._send_all(self._spare), shutdown.SEND_SECONDS)
        await self._spare.close()

    def warn_of_loss(self) -> None:
        if count := self.waiting + self.lost - self._lost_told:
            _log.warning("%s could not send %d of its call records", self._spare.name, count)

    async def _send_all(self, channel: Channel) -> None:
        """A batch that was not acknowledged is sent again under the same key, so it counts once,
        even if the exit and an event loop in another thread both send it."""
        while batch := self._current_batch():
            try:
                await channel.ask(Report, Done, 2, **batch)
            except Error as error:
                if not isinstance(error, Unavailable):
                    self._settle(batch, is_stored=False)
                raise
            self._settle(batch, is_stored=True)

    def _current_batch(self) -> dict[str, Any] | None:
        with self._lock:
            if not self._has_news():
                shutdown.backlogs.discard(self)
                # `note` takes no lock, so it may have run since the last look.
                if not self._has_news():
                    return None
                shutdown.backlogs.add(self)
            self._batch = self._batch or self._next_batch()
            return self._batch

    def _has_news(self) -> bool:
        return bool(self._batch or self._waiting or self.lost > self._lost_told)

    def _settle(self, batch: dict[str, Any], *, is_stored: bool) -> None:
        with self._lock:
            if self._batch is batch:
                self._batch = None
                if is_stored:
                    self._lost_told += batch["lost"]
                else:
                    self.lost += len(batch["calls"])

    def _next_batch(self) -> dict[str, Any]:
        calls: list[Call] = []
        room, take = _BATCH_CHARACTERS, self._waiting.popleft
        for _ in range(min(len(self._waiting), MAX_CALLS)):
            when, grant_id, caller, items, denied, observed = take()
            spelled = []
            for kind, item in items:
                text = f"{kind}:{item}"
                if (length := len(text)) > LONGEST_ITEM or not text.isascii():
                    text, length = _clip(text, LONGEST_ITEM), min(length, LONGEST_ITEM)
                spelled.append(text)
                room -= length
            name = None if caller is None else _name_of(caller)
            kept = tuple(spelled[:MOST_ITEMS])
            calls.append(Call(int(when * 1000), grant_id, name, kept, denied, observed))
            if room <= 0:
                break
        lost = self.lost - self._lost_told
        return {"key": secrets.token_urlsafe(16), "calls": tuple(calls), "lost": lost}


def _name_of(caller: object) -> str:
    # Turning anything else into text could fail, and so end the reports.
    return _clip(caller if isinstance(caller, str) else f"<{type(caller).__name__}>", 128)


def _clip(text: str, length: int) -> str:
    return text[:length].encode(errors="replace").decode()
