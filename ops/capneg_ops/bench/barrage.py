"""Negotiations at a fixed rate, whatever comes back. All are signed before the first is sent."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Final, NamedTuple

from capneg_ops.bench import workload
from capneg_ops.bench.crowd import Answer, Crowd, asking
from capneg_ops.bench.load import until

DEADLINE_SECONDS: Final = 2
"""As long as the client waits for its first answer."""

_MOST_FRAMES: Final = 400_000
_TRIAL_FRAMES: Final = 200


class Plan(NamedTuple):
    requesters: Sequence[str]
    provider: str
    rate: float
    seconds: float


class Tally(NamedTuple):
    sent: int
    seconds: float
    """That the sending took: longer than planned if the generator fell behind."""
    granted: list[tuple[float, float]]
    """When each grant was due to be asked for and when it arrived, in seconds from the start."""
    refused: Counter[str]

    def useful_rate(self, since: float) -> float:
        """Of the grants that met their deadline, and arrived from then until the sending ended."""
        useful = sum(
            since <= arrived <= self.seconds and arrived - due <= DEADLINE_SECONDS
            for due, arrived in self.granted
        )
        return useful / (self.seconds - since)

    def details(self) -> dict[str, float]:
        refusals = {f"{code}_count": count for code, count in self.refused.items()}
        unanswered = self.sent - len(self.granted) - self.refused.total()
        counts = {"granted_count": len(self.granted), **refusals, "unanswered_count": unanswered}
        return {"offered_per_s": self.sent / self.seconds, **counts}


class Barrage(Crowd):
    _start: float
    _plan: Plan
    _frames: list[tuple[float, str, bytes]]

    async def prepare(self, plan: Plan) -> float:
        """Returns the time at which it must be fired, since each frame states when it is sent."""
        count = min(_MOST_FRAMES, max(1, round(plan.rate * plan.seconds)))
        self._plan, lead = plan, 0.0
        for number in (_TRIAL_FRAMES, count, count, count):
            began = time.time()
            self._start = began + lead
            self._frames = self._signed(number)
            if time.time() < self._start:
                return self._start
            lead = 0.1 + 1.5 * (time.time() - began) * count / number
        raise RuntimeError("the machine is too busy to sign the frames in time")

    async def fire(self) -> Tally:
        """Returns once all are answered or past their deadline, and the worker answers again."""
        granted: list[tuple[float, float]] = []
        refused: Counter[str] = Counter()

        def hear(due: float, answer: Answer) -> None:
            if answer.token:
                granted.append((due, time.time() - self._start))
            else:
                refused[answer.code or "rejected"] += 1

        for due, name, frame in self._frames:
            await until(self._start + due, time.time)
            await self._send(name, "negotiate", frame, partial(hear, due))
        seconds = time.time() - self._start + 1 / self._plan.rate
        while self._waiting and time.time() < self._start + seconds + DEADLINE_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await self._ask(self._plan.provider, "list_keys", {})
        self._waiting.clear()
        return Tally(len(self._frames), seconds, granted, refused)

    def _signed(self, count: int) -> list[tuple[float, str, bytes]]:
        plan, frames = self._plan, []
        requests = itertools.cycle([workload.request(name) for name in plan.requesters])
        for number, request in zip(range(count), requests, strict=False):
            due, name = number / plan.rate, request["agent"]
            sent = int(1000 * (self._start + due))
            fields = asking(plan.provider, request, sent)
            frames.append(
                (due, name, self._frame(name, "negotiate", fields, sent, DEADLINE_SECONDS))
            )
        return frames
