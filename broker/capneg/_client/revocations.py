"""A guard's list of revoked grants, and how recently the broker confirmed that it is complete.

A push only adds to the list. Only the signed answer to the guard's own nonce confirms it, as of
the moment that the question was sent.

Both of an agent's connections hear pushes, each on its own thread. So look up single entries of
`revoked`, and never walk it. The time of a confirmation is written after all that it confirms.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Final

from capneg._client.channel import Channel, PushSubscription
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._client.upkeep import Job, Upkeep, stop
from capneg._tasks import pause
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.signing import PublicKey
from capneg_schemas.wire import Confirm, RevocationList, RevocationNews, Revoked

_FIRST_INTERVAL_SECONDS: Final = 0.25
_LONGEST_INTERVAL_SECONDS: Final = 3.0
_KEEP_PAST_EXPIRY_SECONDS: Final = 60

_log = logging.getLogger("capneg")


class RevocationTracker:
    def __init__(self, channel: Channel, max_silence: float, on_change: Callable[[], None]) -> None:
        self._channel = channel
        self._on_change = on_change
        self._interval = min(max_silence / 5, _LONGEST_INTERVAL_SECONDS)
        self.revoked: dict[str, Revoked] = {}
        self.keys: dict[str, PublicKey] = {}
        """The broker's keys, by thumbprint. The dict is replaced when they change, never edited."""
        self.last_error: Error | None = None
        """Why the last attempt to confirm failed, if it did."""
        self.epoch = 0
        """The highest that the broker has named. Every grant of an earlier one is void."""
        self._after = 0
        self._is_complete = False
        # By two clocks: the monotonic one stops while the machine sleeps, and the other can be set.
        self._confirmed = float("-inf"), float("-inf")
        self._broker_offset = float("-inf")
        self._listener: PushSubscription | None = None
        self._job: Job | None = None

    @property
    def silence(self) -> float:
        """The seconds since the last confirmation."""
        monotonic, wall = self._confirmed
        awake, by_wall = time.monotonic() - monotonic, time.time() - wall
        return max(by_wall, awake)

    def now(self) -> float:
        """The later of this machine's time and the broker's, so that no grant gains from skew."""
        own, brokers = time.time(), time.monotonic() + self._broker_offset
        return max(brokers, own)

    async def start(self, timeout: float) -> None:
        """Over the agent's own connection, so that a short program never needs a second."""
        self._listener = await self._listen(self._channel)
        await self._confirm(self._channel, timeout)
        self._job = Job(self._channel, self._keep_confirming)

    async def stop(self) -> None:
        await stop(self._job)
        if (listener := self._listener) and asyncio.get_running_loop() is self._channel.loop:
            self._listener = None
            await listener.stop()

    async def _listen(self, channel: Channel) -> PushSubscription:
        return await channel.listen("revocations", RevocationNews, self._hear)

    def _hear(self, news: RevocationNews) -> None:
        self._add(news.revoked)

    async def _keep_confirming(self, upkeep: Upkeep) -> None:
        listener, seconds = None, min(self._interval, _FIRST_INTERVAL_SECONDS)
        try:
            with upkeep.channel.notifications.watch() as reconnected:
                while True:
                    await pause(seconds, reconnected)
                    try:
                        channel = await upkeep.connect()
                        listener = listener or await self._listen(channel)
                        await self._confirm(channel, DEFAULT_TIMEOUT, reconnected)
                        self.last_error = None
                    except Error as error:
                        self._note_failure(error)
                    share = random.uniform(0.7, 1) * (0.1 if self.last_error else 1)
                    seconds = self._interval * share
        finally:
            # A guard that was closed says so first, and never shows this.
            problem = "its agent's event loop has been closed: use capneg.connect_sync"
            self.last_error = InvalidInput(problem, code="wrong_loop")
            if listener:
                await listener.stop()

    def _note_failure(self, error: Error) -> None:
        if not self.last_error or error.code != self.last_error.code:
            _log.warning("%s's guard cannot confirm revocations: %s", self._channel.name, error)
        self.last_error = error

    async def _confirm(
        self, channel: Channel, timeout: float, wake: asyncio.Event | None = None
    ) -> None:
        while await with_retries(partial(self._fetch_page, channel), timeout, wake=wake):
            pass
        lapsed = self.now() - _KEEP_PAST_EXPIRY_SECONDS
        for grant_id, each in self.revoked.copy().items():
            if each.expires_at < lapsed:
                del self.revoked[grant_id]

    async def _fetch_page(self, channel: Channel, seconds: float) -> bool:
        """Fetch one page of revocations. Returns whether there are more."""
        sent = time.monotonic(), time.time()
        position: dict[str, Any] = {"after": self._after, "complete": self._is_complete}
        answer = await channel.ask(Confirm, RevocationList, seconds, **position)
        self._add(answer.revoked)
        self._after = answer.after
        if answer.epoch > self.epoch:
            self.epoch = answer.epoch
            self._on_change()
        self._broker_offset = answer.time / 1000 - time.monotonic()
        if answer.keys != tuple(key.text for key in self.keys.values()):
            self.keys = {key.thumbprint: key for key in map(PublicKey, answer.keys)}
        if not answer.more:
            self._is_complete, self._confirmed = True, sent
        return answer.more

    def _add(self, revoked: Iterable[Revoked]) -> None:
        if new := {each.grant_id: each for each in revoked if each.grant_id not in self.revoked}:
            self.revoked.update(new)
            self._on_change()
