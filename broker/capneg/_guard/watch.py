"""What a guard knows of revocations, and how recently the broker confirmed that it is all.

News by push only adds to the list. Only the signed answer to the guard's own nonce confirms it,
and counts from the moment that the question was sent.
"""

import asyncio
import logging
import random
import time
from collections.abc import Iterable
from typing import Any, Final

from capneg._client.channel import Channel, Listening
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._tasks import end, pause
from capneg_schemas.errors import Error
from capneg_schemas.messages import Confirm
from capneg_schemas.replies import RevocationList, RevocationNews, Revoked
from capneg_schemas.signing import PublicKey

_LONGEST_INTERVAL: Final = 3.0
_KEPT_PAST_EXPIRY: Final = 60

_log = logging.getLogger("capneg")


class Watch:
    def __init__(self, channel: Channel, max_silence: float) -> None:
        self._channel = channel
        self._interval = min(max_silence / 5, _LONGEST_INTERVAL)
        self.revoked: dict[str, Revoked] = {}
        self.keys: dict[str, PublicKey] = {}
        """By thumbprint. It is replaced, not edited, when the keys change."""
        self.trouble: Error | None = None
        """Why the last attempt to confirm failed, if it did."""
        self._after = 0
        self._is_complete = False
        # By both clocks: one stops while the machine sleeps, and the other can be set.
        self._confirmed = float("-inf"), float("-inf")
        self._broker_offset = float("-inf")
        self._listening: Listening | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def silence(self) -> float:
        steady, wall = self._confirmed
        return max(time.monotonic() - steady, time.time() - wall)

    def now(self) -> float:
        """The later of this machine's time and the broker's, so that no grant gains from skew."""
        return max(time.time(), time.monotonic() + self._broker_offset)

    async def start(self, timeout: float) -> None:
        self._listening = await self._channel.listen(
            "revocations", RevocationNews, lambda news: self._add(news.revoked)
        )
        await self._reconcile(timeout)
        self._task = asyncio.create_task(self._keep_up())

    async def stop(self) -> None:
        await end(self._task)
        if listening := self._listening:
            self._listening = None
            await listening.stop()

    async def _keep_up(self) -> None:
        with self._channel.bells.hearing() as returned:
            while True:
                share = random.uniform(0.7, 1) * (0.1 if self.trouble else 1)
                await pause(self._interval * share, returned)
                try:
                    await self._reconcile(DEFAULT_TIMEOUT, returned)
                    self.trouble = None
                except Error as error:
                    if not self.trouble or error.code != self.trouble.code:
                        _log.warning(
                            "%s's guard cannot confirm revocations: %s", self._channel.name, error
                        )
                    self.trouble = error

    async def _reconcile(self, timeout: float, wake: asyncio.Event | None = None) -> None:
        while await with_retries(self._ask, timeout, wake=wake):
            pass
        lapsed = self.now() - _KEPT_PAST_EXPIRY
        for grant_id in [key for key, each in self.revoked.items() if each.expires_at < lapsed]:
            del self.revoked[grant_id]

    async def _ask(self, seconds: float) -> bool:
        """Returns whether there is more to ask for."""
        sent = time.monotonic(), time.time()
        place: dict[str, Any] = {"after": self._after, "complete": self._is_complete}
        answer = await self._channel.ask(Confirm, RevocationList, seconds, **place)
        self._add(answer.revoked)
        self._after = answer.after
        self._broker_offset = answer.time / 1000 - time.monotonic()
        if answer.keys != tuple(key.text for key in self.keys.values()):
            self.keys = {key.thumbprint: key for key in map(PublicKey, answer.keys)}
        if not answer.more:
            self._is_complete, self._confirmed = True, sent
        return answer.more

    def _add(self, revoked: Iterable[Revoked]) -> None:
        self.revoked.update((each.grant_id, each) for each in revoked)
