"""Run the engine once for equal questions, and so that a costly one delays only other costly ones.

Most decisions take few steps, fewer than asking another worker would, and are made on the spot.
The others queue for one thread, on the one worker that claims them.
"""

import asyncio
import random
import time
from functools import partial
from typing import Final, NamedTuple

from capneg import engine
from capneg.engine import Rules, Verdict
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.errors import Unavailable
from capneg_workers.cache import CLAIM_SECONDS, DecisionCache
from capneg_workers.costs import Costs

_QUICK_STEPS: Final = 10_000
_LONGEST_QUEUE_SECONDS: Final = 5
_LOOK_AGAIN_SECONDS: Final = (0.02, 0.08)


class Question(NamedTuple):
    request: Request
    offer: Descriptor
    rules: Rules
    now: int


class Decider:
    def __init__(self, cache: DecisionCache, costs: Costs) -> None:
        self._cache = cache
        self._costs = costs
        self._thread = asyncio.Lock()
        self._running: dict[str, asyncio.Task[Verdict]] = {}
        self._just_made: dict[str, Verdict] = {}
        """Equal questions miss the cache in one trip, and so come in one pass of the event loop."""

    async def decide(self, key: str, asker: str, question: Question) -> Verdict:
        """`key` stands for the whole question. The verdict goes into the cache."""
        if verdict := self._just_made.get(key):
            return verdict
        if key not in self._running:
            quickly = partial(engine.judge_within, _QUICK_STEPS, *question)
            if verdict := self._costs.here(asker, quickly):
                self._cache.put(key, verdict)
                if not self._just_made:
                    asyncio.get_running_loop().call_soon(self._just_made.clear)
                self._just_made[key] = verdict
                return verdict
            self._running[key] = asyncio.create_task(self._once(key, asker, question))
            self._running[key].add_done_callback(lambda _: self._running.pop(key))
        return await asyncio.shield(self._running[key])

    async def _once(self, key: str, asker: str, question: Question) -> Verdict:
        is_claimed = await self._claim(key)
        try:
            verdict = await self._cache.get(key)
            if verdict is None:
                verdict = await self._in_turn(asker, question)
                self._cache.put(key, verdict)
            return verdict
        finally:
            if is_claimed:
                self._cache.release(key)

    async def _claim(self, key: str) -> bool:
        # Redis is not trusted to let another's claim lapse.
        end = time.monotonic() + CLAIM_SECONDS
        while time.monotonic() < end:
            if await self._cache.claim(key):
                return True
            await asyncio.sleep(random.uniform(*_LOOK_AGAIN_SECONDS))
        return False

    async def _in_turn(self, asker: str, question: Question) -> Verdict:
        try:
            async with asyncio.timeout(_LONGEST_QUEUE_SECONDS):
                await self._thread.acquire()
        except TimeoutError:
            raise Unavailable("the worker is busy with costly requests", code="busy") from None
        try:
            return await self._costs.in_thread(asker, partial(engine.judge, *question))
        finally:
            self._thread.release()
