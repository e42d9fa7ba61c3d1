"""Send a guard's checks to the audit in batches, off the caller's path, and count what is lost."""

import asyncio
import contextlib
import secrets
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any, Final

from capneg._client.channel import Channel
from capneg._tasks import end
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


class CallLog:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._waiting: deque[Checked] = deque()
        self.lost = 0
        self._lost_told = 0
        self._batch: dict[str, Any] | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def is_all_sent(self) -> bool:
        return not (self._batch or self._waiting or self.lost > self._lost_told)

    def note(self, checked: Checked) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(checked)
        else:
            self._lose(1)

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep_sending())

    async def stop(self) -> None:
        await end(self._task)
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self._send_all()
        self._lose(len(self._waiting) + (len(self._batch["calls"]) if self._batch else 0))
        self._waiting.clear()
        self._batch = None

    async def _keep_sending(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            with contextlib.suppress(Error):
                await self._send_all()

    async def _send_all(self) -> None:
        """A batch that was not acknowledged is sent again under the same key."""
        while not self.is_all_sent:
            batch = self._batch = self._batch or self._next_batch()
            try:
                await self._channel.ask(Report, Done, 2, **batch)
            except Error as error:
                if not isinstance(error, Unavailable):
                    self._lose(len(batch["calls"]))
                    self._batch = None
                raise
            self._lost_told += batch["lost"]
            self._batch = None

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

    def _lose(self, count: int) -> None:
        with self._lock:
            self.lost += count


def _name_of(caller: object) -> str:
    # Turning anything else into text could fail, and so end the reports.
    return _clip(caller if isinstance(caller, str) else f"<{type(caller).__name__}>", 128)


def _clip(text: str, length: int) -> str:
    return text[:length].encode(errors="replace").decode()
