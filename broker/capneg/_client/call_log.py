"""Send a guard's checks to the audit in batches, off the caller's path, and count what is lost.

No caller's flood costs another a record: see `_FairQueue`. Anyone who can reach a gateway causes
anonymous denials. Once the broker has no room for them they are only counted.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import secrets
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Any, Final

import msgspec

from capneg._client import shutdown
from capneg._client.call_shape import CallShape
from capneg._client.channel import Channel
from capneg._client.retry import may_pass, with_retries
from capneg._client.upkeep import Upkeep, upkeep_loop
from capneg._threads import block_on
from capneg_schemas.arguments import PathTest
from capneg_schemas.documents import Access
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.wire import MAX_CALLS, CallRecord, Done, Report

MOST_ITEMS: Final = 16
LONGEST_ITEM: Final = 1024
"""A record is cut to these bounds, so one that reaches them may lack something."""

_MAX_WAITING: Final = 100_000
_INTERVAL_SECONDS: Final = 0.5
_BATCH_CHARACTERS: Final = 100_000
_CLOSING_SECONDS: Final = 2
_COUNTING_SECONDS: Final = 10
_LONGEST_PAUSE_SECONDS: Final = 5
"""The broker may ask for far longer, but a first grant or a new policy makes room at once."""

_log = logging.getLogger("capneg")


class CheckedCall(msgspec.Struct, frozen=True, gc=False):
    """A check as it happened. It becomes a record later, off the caller's path."""

    time: float
    grant_id: str | None
    caller: object
    items: Iterable[tuple[str, object]]
    denial: str | None
    observed: bool

    @property
    def is_anonymous(self) -> bool:
        return self.grant_id is None or (self.caller is None and self.denial is not None)


def note_path(
    noted: dict[tuple[str, str], None], allows: PathTest, access: Access, path: str
) -> bool:
    """Test a `path` rule's value, and keep it as an item for the record, as far as one has room."""
    # Any other value is no path, and may be a secret.
    if len(noted) < MOST_ITEMS and path.startswith("/"):
        noted[access, path[:LONGEST_ITEM]] = None
    return allows(access, path)


class _FairQueue:
    """One line for each caller and verdict, and one for all anonymous calls. They take turns.

    A line may grow only while it is shorter than the room that is left. So it gets at most half of
    the queue, and the longest is the first to lose a call.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal's handler may check a call.
        self._lines: OrderedDict[Hashable, deque[tuple[int, CheckedCall]]] = OrderedDict()
        self._numbers = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def offer(self, checked: CheckedCall) -> bool:
        caller = checked.caller if isinstance(checked.caller, str) else None
        key = None if checked.is_anonymous else (caller, checked.denial is None, checked.observed)
        with self._lock:
            line = self._lines.get(key) or deque()
            waiting = len(line)
            if waiting >= _MAX_WAITING - self._length or (not key and waiting >= _MAX_WAITING // 4):
                return False
            line.append((next(self._numbers), checked))
            if not waiting:
                self._lines[key] = line
            self._length += 1
        return True

    def take(self) -> tuple[int, CheckedCall]:
        """The next line's oldest call, after a number that tells the order of arrival."""
        with self._lock:
            key, line = self._lines.popitem(last=False)
            taken = line.popleft()
            if line:
                self._lines[key] = line
            self._length -= 1
        return taken


class CallLog:
    """Any thread may `add` to it. While it has unsent records, it is in `shutdown.backlogs`."""

    def __init__(self, channel: Channel) -> None:
        # The log can outlive the guard and its event loop, so it keeps no open connection.
        self._unopened = channel.unopened_copy()
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._waiting = _FairQueue()
        self.lost = 0
        self._lost_reported = 0
        self._batch: dict[str, Any] | None = None
        self._anonymous_in_batch = 0
        self._counting_until = -math.inf
        """Until then, anonymous denials are only counted."""
        self._is_held_up = False
        """Whether `send_now` has failed since a batch was last stored."""
        self._sending = asyncio.Lock()
        shutdown.cover_multiprocessing_child(self.pid)

    @property
    def waiting(self) -> int:
        batch = self._batch
        return len(self._waiting) + (len(batch["calls"]) if batch else 0)

    def add(self, checked: CheckedCall) -> None:
        if not self._waiting.offer(checked):
            with self._lock:
                self.lost += 1
        shutdown.backlogs.add(self)

    async def keep_sending(self, upkeep: Upkeep) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            try:
                await self._send_in_turn(upkeep)
            except Error as error:
                if isinstance(error, Unavailable) and error.code == "rate_limited":
                    await asyncio.sleep(min(error.retry_after, _LONGEST_PAUSE_SECONDS))

    def send_now(self, upkeep: Upkeep) -> None:
        """Block until what waits is stored. In an outage, only the first call waits."""

        async def send() -> None:
            async with upkeep.in_use(), asyncio.timeout(_CLOSING_SECONDS):
                await with_retries(lambda _: self._send_in_turn(upkeep), _CLOSING_SECONDS)

        if not self._is_held_up:
            try:
                block_on(upkeep_loop(), send())
            except (Error, TimeoutError):
                self._is_held_up = True

    async def _send_in_turn(self, upkeep: Upkeep) -> None:
        async with self._sending:
            await self._send_all(await upkeep.connect(), may_put_off_count=True)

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

    async def _send_all(self, channel: Channel, *, may_put_off_count: bool = False) -> None:
        """A batch that was not acknowledged is sent again under the same key, so it counts once,
        even if the exit and an event loop in another thread both send it."""
        while batch := self._current_batch(may_put_off_count=may_put_off_count):
            try:
                done = await channel.ask(Report, Done, 2, **batch)
            except Error as error:
                if may_pass(error):
                    raise
                self._settle(batch, is_stored=False)
                # After a fault of this batch alone, the next one goes at once and reports the loss.
                if error.code != "malformed" or not batch["calls"]:
                    raise
            else:
                self._settle(batch, is_stored=True, over_quota=done.lost)

    def _current_batch(self, *, may_put_off_count: bool) -> dict[str, Any] | None:
        with self._lock:
            if not self._has_unsent():
                shutdown.backlogs.discard(self)
                # `add` does not take this lock, so it may have run since the last look.
                if not self._has_unsent():
                    return None
                shutdown.backlogs.add(self)
            if self._batch is None:
                is_counting = time.monotonic() < self._counting_until
                batch = self._next_batch(is_counting=is_counting)
                # Each count is a record too, so a flood's are sent now and then.
                if batch["calls"] or not (is_counting and may_put_off_count):
                    self._batch = batch
            return self._batch

    def _has_unsent(self) -> bool:
        return bool(self._batch or self._waiting or self.lost > self._lost_reported)

    def _settle(self, batch: dict[str, Any], *, is_stored: bool, over_quota: int = 0) -> None:
        """`over_quota` is how many of its calls the broker has itself recorded as lost."""
        with self._lock:
            if self._batch is batch:
                self._batch = None
                if is_stored:
                    self._is_held_up = False
                    self.lost += over_quota
                    self._lost_reported += batch["lost"] + over_quota
                    # Any other number shows that a holder's calls were the ones past the quota.
                    anonymous = self._anonymous_in_batch
                    if anonymous and over_quota in (anonymous, len(batch["calls"])):
                        self._counting_until = time.monotonic() + _COUNTING_SECONDS
                else:
                    self.lost += len(batch["calls"])

    def _next_batch(self, *, is_counting: bool) -> dict[str, Any]:
        records: dict[int, CallRecord] = {}
        characters = self._anonymous_in_batch = 0
        while self._waiting and len(records) < MAX_CALLS and characters < _BATCH_CHARACTERS:
            number, checked = self._waiting.take()
            if is_counting and checked.is_anonymous:
                self.lost += 1
            else:
                records[number] = _record_of(checked)
                characters += sum(map(len, records[number].items))
                self._anonymous_in_batch += checked.is_anonymous
        calls = [records[number] for number in sorted(records)]
        lost = self.lost - self._lost_reported
        return {"key": secrets.token_urlsafe(16), "calls": tuple(calls), "lost": lost}


def _record_of(checked: CheckedCall) -> CallRecord:
    items, shapes = [], []
    for kind, item in checked.items:
        if not isinstance(item, CallShape):
            items.append(_clip(f"{kind}:{item}", LONGEST_ITEM))
        elif checked.denial is None or checked.observed:
            shapes.append(f"{kind}:{item}")
    # Limits come last, so a record that ends in one has lost no path.
    items = sorted(dict.fromkeys(items), key=lambda item: item.startswith("limit:"))
    # A shape displaces nothing, and does not make a whole record look as if it had been cut.
    items = items + shapes if len(items) + len(shapes) < MOST_ITEMS else items[:MOST_ITEMS]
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
