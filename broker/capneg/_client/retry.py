"""Send a message again: after a transient failure, or as a hedge against a frozen worker."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Container
from typing import Final, TypeVar

from capneg._tasks import pause
from capneg._token_bucket import TokenBucket
from capneg_schemas.errors import Error, Unavailable

DEFAULT_TIMEOUT: Final = 10.0
TOLD_TO_WAIT: Final = ("rate_limited", "overloaded")
"""The codes with which the broker asks a caller to back off."""

_FIRST_ATTEMPT_SECONDS: Final = 2.0
_SHORTEST_ATTEMPT_SECONDS: Final = 0.05
_FIRST_BACKOFF_SECONDS: Final = 0.05
_LONGEST_BACKOFF_SECONDS: Final = 1
_BUDGET_POLL_SECONDS: Final = (0.05, 0.5)
_EARLIEST_HEDGE_SECONDS: Final = 0.25
_HEDGES: Final = 8
_LEAST_BLOCK_SECONDS: Final = 1
_MOST_EXCUSED_SECONDS: Final = 60

M = TypeVar("M")
T = TypeVar("T")


class NoAnswer(Unavailable):
    """No worker was heard from, as opposed to one that said it could not decide."""


def may_pass(error: Error) -> bool:
    """Whether work in the background should wait it out. A caller is told of a wrong clock at once,
    but a lease or a subscription has to outlast one, and credentials that are renewed late."""
    return isinstance(error, Unavailable) or error.code in ("clock_skew", "credentials_expired")


class RetryBudget(TokenBucket):
    """How fast all of one agent's calls together may send again."""

    def __init__(self) -> None:
        super().__init__(per_second=20, burst=100)

    async def take_within(self, seconds: float) -> bool:
        """Wait for a token. It polls, since answers to other calls may add tokens meanwhile."""
        deadline = time.monotonic() + seconds
        while not self.take():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            await asyncio.sleep(min(random.uniform(*_BUDGET_POLL_SECONDS), left))
        return True

    def earn(self, tokens: int = 1) -> None:
        """Call it for an answer, which shows that the broker has room."""
        self.spend(-tokens)


async def with_retries(
    attempt: Callable[[float], Awaitable[T]],
    timeout: float,
    *,
    wake: asyncio.Event | None = None,
    final: Container[str] = (),
    budget: RetryBudget | None = None,
    first_seconds: float = _FIRST_ATTEMPT_SECONDS,
) -> T:
    """Retry `Unavailable` with full jitter, for `timeout` seconds in all.

    `attempt` is given the seconds that it may take. `wake` cuts a wait short, and the codes in
    `final` are not retried. A call with no `budget` has one of its own.
    """
    attempts = _Attempts(timeout, wake, budget := budget or RetryBudget(), first_seconds)
    while True:
        seconds = attempts.begin()
        try:
            answer = await attempt(seconds)
        except Unavailable as error:
            failure = attempts.note_failure(error, seconds)
        else:
            budget.earn()
            return answer
        if failure.code in final or not await attempts.wait_for_next(failure):
            raise failure


class _Attempts:
    """The attempts of one call: how long each may take, and when the next one comes."""

    def __init__(
        self, timeout: float, wake: asyncio.Event | None, budget: RetryBudget, first_seconds: float
    ) -> None:
        self._deadline = time.monotonic() + timeout
        self._last_deadline = self._deadline + _MOST_EXCUSED_SECONDS
        self._wake = wake
        self._budget = budget
        self._attempt_seconds = first_seconds
        self._failure: Unavailable | None = None
        self._backoff = _FIRST_BACKOFF_SECONDS
        self._began = 0.0

    def begin(self) -> float:
        """The seconds that this attempt may take."""
        self._began = time.monotonic()
        return min(self._attempt_seconds, max(0, self._deadline - self._began))

    def note_failure(self, error: Unavailable, seconds: float) -> Unavailable:
        """Returns the failure that counts."""
        self._excuse_block(self._began + seconds)
        if isinstance(error, NoAnswer) and error.code == "timeout":
            if self._failure and seconds < self._attempt_seconds:
                # The deadline cut this attempt short, so the earlier failure is the real cause.
                return self._failure
            self._attempt_seconds *= 1.5
        self._failure = error
        return error

    async def wait_for_next(self, failure: Unavailable) -> bool:
        """False if there is no time or no budget for another attempt."""
        left, is_told = self._seconds_to_spare(), failure.code in TOLD_TO_WAIT
        if left <= 0 or (is_told and failure.retry_after > left):
            return False
        seconds = min(self._least_delay() + random.uniform(0, self._backoff), left)
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)
        due = time.monotonic() + seconds
        await pause(seconds, self._wake or asyncio.Event())
        self._excuse_block(due)
        return not is_told or await self._budget.take_within(self._seconds_to_spare())

    def _excuse_block(self, due: float) -> None:
        """The time that the program blocked its event loop is not the broker's to answer for."""
        if (late := time.monotonic() - due) > _LEAST_BLOCK_SECONDS:
            self._deadline = min(self._deadline + late, self._last_deadline)

    def _least_delay(self) -> float:
        match self._failure:
            case Unavailable(code=code, retry_after=seconds) if code in TOLD_TO_WAIT:
                # Callers that were refused together must not come back together.
                return seconds * random.uniform(1, 1.5)
            case Unavailable(code="awaiting_provider", retry_after=seconds):
                # A notification ends the wait when the provider has answered.
                return seconds
            case Unavailable(code="bus_unavailable") if self._wake:
                # So does the reconnection, which many polling calls would only delay.
                return 1
        return 0

    def _seconds_to_spare(self) -> float:
        return self._deadline - time.monotonic() - _SHORTEST_ATTEMPT_SECONDS


async def hedged(
    send: Callable[[], Awaitable[None]],
    arrivals: asyncio.Queue[M | None],
    read: Callable[[M], T],
    timeout: float,
    *,
    may_hedge: Callable[[], bool],
    is_refusal: Callable[[T], bool],
) -> T:
    """Send a request, and copies of it in the second half of `timeout`. The first reply wins.

    NATS keeps giving a frozen worker its share of the messages, and a copy may reach another.
    Once a copy is out, a refusal counts only if no other reply comes: one worker may be refusing
    the copy while another serves the original. The replies to all of them come to `arrivals`,
    where None is this function's own alarm. Raises `TimeoutError`.
    """
    loop, deadline = asyncio.get_running_loop(), time.monotonic() + timeout
    delay, left = max(timeout / 2, _EARLIEST_HEDGE_SECONDS), timeout
    interval, unanswered, refusal = delay / _HEDGES, 1, None
    alarm = loop.call_later(min(delay, left), arrivals.put_nowait, None)
    try:
        await send()
        while unanswered:
            if (arrival := await arrivals.get()) is not None:
                if not is_refusal(reply := read(arrival)):
                    return reply
                unanswered, refusal = unanswered - 1, refusal or reply
            elif delay >= left:
                break
            else:
                delay, left = interval * random.uniform(0.7, 1.1), deadline - time.monotonic()
                alarm = loop.call_later(min(delay, left), arrivals.put_nowait, None)
                if refusal is None and left > 0 and may_hedge():
                    unanswered += 1
                    await send()
    finally:
        alarm.cancel()
    if refusal is None:
        raise TimeoutError
    return refusal
