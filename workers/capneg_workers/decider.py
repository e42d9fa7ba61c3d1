"""Run the engine so that a costly request delays only other costly ones.

Most decisions take few steps and are made on the spot. The others queue for one thread, where
attempts that ask the same thing share one run.
"""

import asyncio
from typing import Final

from capneg import engine
from capneg.engine import Rules, Verdict
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.errors import Unavailable

_QUICK_STEPS: Final = 10_000
_LONGEST_QUEUE_SECONDS: Final = 5


class Decider:
    def __init__(self) -> None:
        self._thread = asyncio.Lock()
        self._running: dict[str, asyncio.Task[Verdict]] = {}

    async def decide(
        self, key: str, request: Request, offer: Descriptor, rules: Rules, now: int
    ) -> Verdict:
        """`key` stands for all the inputs."""
        if key not in self._running:
            if verdict := engine.judge_within(_QUICK_STEPS, request, offer, rules, now):
                return verdict
            self._running[key] = asyncio.create_task(self._in_turn(request, offer, rules, now))
            self._running[key].add_done_callback(lambda _: self._running.pop(key))
        return await asyncio.shield(self._running[key])

    async def _in_turn(
        self, request: Request, offer: Descriptor, rules: Rules, now: int
    ) -> Verdict:
        try:
            async with asyncio.timeout(_LONGEST_QUEUE_SECONDS):
                await self._thread.acquire()
        except TimeoutError:
            raise Unavailable("the worker is busy with costly requests", code="busy") from None
        try:
            return await asyncio.to_thread(engine.judge, request, offer, rules, now)
        finally:
            self._thread.release()
