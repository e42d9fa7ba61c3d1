"""Notice that this worker's own clock is wrong, so that it leaves the work to the others.

No clock is right by definition, not even NATS's. Each worker measures how far its clock is from
NATS's and tells the others, and it stands aside if more clocks agree with another worker's than
with its own. So some worker always serves. One that nobody outvotes may still be wrong, as when it
is the only one, and there each agent's clock casts the deciding vote for its own message.

NATS's time is kept against the monotonic clock, so a wall clock that is set is noticed at once.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from typing import Final

import nats.errors
from cachetools import TTLCache
from nats.aio.msg import Msg

from capneg._tasks import pause
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.wire import CLOCK_SKEW_SECONDS
from capneg_workers.constants import INBOX
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import STATUS
from capneg_workers.store.streams import put_timed

_SUBJECT: Final = f"{INBOX}.clocks.v1"
"""Under the inbox, where every worker and no agent may publish and subscribe."""
_KEY: Final = "clock"

_TOLERANCE_SECONDS: Final = CLOCK_SKEW_SECONDS / 2
_ROUND_SECONDS: Final = 0.5
_VOTE_SECONDS: Final = 3
_READING_SECONDS: Final = 30
"""How long a reading of NATS's clock is used while all clocks agree. Each one is a write."""
_SLOWEST_READING_SECONDS: Final = 2

_log = logging.getLogger("capneg.worker")


class _Vote(Stored, frozen=True):
    """`skew` is a difference and no time, so a vote that is delayed is still true."""

    worker: str
    skew: float


class ClockMonitor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._id = secrets.token_hex(8)
        self._nats_offset: float | None = None
        """NATS's time less the monotonic time."""
        self._read_at = -math.inf
        self._others: TTLCache[str, float] = TTLCache(math.inf, _VOTE_SECONDS)
        self._newcomer = asyncio.Event()
        self._logged = False, False, False

    @property
    def skew(self) -> float:
        """The seconds by which this clock is ahead of NATS's, or 0 if that could never be read."""
        if self._nats_offset is None:
            return 0
        return time.time() - time.monotonic() - self._nats_offset

    @property
    def is_off(self) -> bool:
        return not _agree(self.skew, 0)

    @property
    def is_outvoted(self) -> bool:
        if _agree(mine := self.skew, 0):
            return False
        others = self._other_skews()

        def support(skew: float) -> int:
            return sum(_agree(skew, each) for each in (0, mine, *others))

        return any(not _agree(each, mine) and support(each) > support(mine) for each in others)

    def check_vote(self) -> None:
        if self.is_outvoted:
            raise self._refusal()

    def check(self, agents_time: float) -> None:
        """Raises Unavailable if this clock is outvoted, or if the agent's sides with NATS's."""
        self.check_vote()
        ahead = time.time() - agents_time
        if self.is_off and abs(ahead - self.skew) <= CLOCK_SKEW_SECONDS < abs(ahead):
            raise self._refusal()

    async def start(self) -> None:
        """Call it before the worker serves, and then `run`."""
        with self._store.reaching(expects_answer=False):
            await self._store.bus.subscribe(_SUBJECT, cb=self._count)
        await self._vote()
        if self.is_off:
            # The others answer a newcomer at once.
            await pause(_ROUND_SECONDS, self._newcomer)

    async def run(self) -> None:
        while True:
            await self._vote()
            self._log_change()
            await pause(_ROUND_SECONDS, self._newcomer)

    async def _vote(self) -> None:
        # A difference may only mean that NATS's clock was set, or that this machine has slept.
        is_disputed = not all(_agree(each, 0) for each in (self.skew, *self._other_skews()))
        if is_disputed or time.monotonic() > self._read_at + _READING_SECONDS:
            with contextlib.suppress(Unavailable):
                await self._read_nats_clock()
        if self._nats_offset is not None:
            with contextlib.suppress(OSError, nats.errors.Error):
                await self._store.bus.publish(_SUBJECT, encode(_Vote(self._id, self.skew)))

    async def _read_nats_clock(self) -> None:
        began = time.monotonic()
        stamp = await put_timed(self._store, STATUS, _KEY, Stored())
        if stamp and (ended := time.monotonic()) < began + _SLOWEST_READING_SECONDS:
            self._nats_offset, self._read_at = stamp - (began + ended) / 2, ended

    async def _count(self, message: Msg) -> None:
        with contextlib.suppress(InvalidInput):
            vote = decode_stored(message.data, _Vote, "a worker's clock")
            if vote.worker != self._id:
                if vote.worker not in self._others:
                    self._newcomer.set()
                self._others[vote.worker] = vote.skew

    def _other_skews(self) -> list[float]:
        # The cache's time stands still inside, so that no vote lapses while it is read.
        with self._others.timer:
            return list(self._others.values())

    def _refusal(self) -> Unavailable:
        return Unavailable(f"a worker's clock is {self._difference()}", code="worker_clock")

    def _difference(self) -> str:
        skew = self.skew
        return f"{abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} NATS's"

    def _log_change(self) -> None:
        is_off, is_outvoted = self.is_off, self.is_outvoted
        state = is_off, is_outvoted, is_off and self.skew > 0
        if state == self._logged:
            return
        self._logged = state
        if is_outvoted:
            _log.error(
                "this worker's clock is %s, so it leaves the work to others until it is set right",
                self._difference(),
            )
        elif is_off:
            _log.warning("this worker's clock is %s: one of the two is wrong", self._difference())
        else:
            _log.warning("this worker's clock agrees with NATS's again")


def _agree(first: float, second: float) -> bool:
    return abs(first - second) <= _TOLERANCE_SECONDS
