"""Send a message again: after a transient failure, or as a hedge against a frozen worker."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Container, Coroutine
from typing import Any, Final, Generic, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random_exponential

from capneg._tasks import pause
from capneg._token_bucket import TokenBucket
from capneg_schemas.errors import Error, Unavailable

DEFAULT_TIMEOUT: Final = 10.0
TOLD_TO_WAIT: Final = ("rate_limited", "overloaded")
"""The codes with which the broker asks a caller to back off."""

_FIRST_ATTEMPT_SECONDS: Final = 2.0
_SHORTEST_ATTEMPT_SECONDS: Final = 0.05
_BACKOFF: Final = wait_random_exponential(multiplier=0.05, max=1)
_BUDGET_POLL_SECONDS: Final = (0.05, 0.5)
_EARLIEST_HEDGE_SECONDS: Final = 0.25
_HEDGES: Final = 8
_LEAST_BLOCK_SECONDS: Final = 1
_MOST_EXCUSED_SECONDS: Final = 60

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
    attempts = _Attempts(attempt, timeout, wake, budget or RetryBudget(), first_seconds)
    retrying = AsyncRetrying(
        retry=retry_if_exception(lambda e: isinstance(e, Unavailable) and e.code not in final),
        stop=attempts.should_stop,
        wait=attempts.delay,
        sleep=attempts.sleep,
        reraise=True,
    )
    return await retrying(attempts.make)


class _Attempts(Generic[T]):
    """The attempts of one call: how long each may take, and when the next one comes."""

    def __init__(
        self,
        attempt: Callable[[float], Awaitable[T]],
        timeout: float,
        wake: asyncio.Event | None,
        budget: RetryBudget,
        first_seconds: float,
    ) -> None:
        self._attempt = attempt
        self._deadline = time.monotonic() + timeout
        self._last_deadline = self._deadline + _MOST_EXCUSED_SECONDS
        self._wake = wake
        self._budget = budget
        self._attempt_seconds = first_seconds
        self._failure: Unavailable | None = None

    async def make(self) -> T:
        seconds = min(self._attempt_seconds, max(0, self._deadline - time.monotonic()))
        due = time.monotonic() + seconds
        try:
            answer = await self._attempt(seconds)
        except Unavailable as error:
            self._excuse_block(due)
            if isinstance(error, NoAnswer) and error.code == "timeout":
                if self._failure and seconds < self._attempt_seconds:
                    # The deadline cut this attempt short, so the earlier failure is the real cause.
                    raise self._failure from None
                self._attempt_seconds *= 1.5
            self._failure = error
            raise
        self._budget.earn()
        return answer

    def should_stop(self, _: RetryCallState) -> bool:
        left, failure = self._seconds_to_spare(), self._failure
        return left <= 0 or bool(
            failure and failure.code in TOLD_TO_WAIT and failure.retry_after > left
        )

    def delay(self, state: RetryCallState) -> float:
        return max(0, min(self._least_delay() + _BACKOFF(state), self._seconds_to_spare()))

    async def sleep(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        await pause(seconds, self._wake or asyncio.Event())
        self._excuse_block(due)
        failure = self._failure
        if (
            failure
            and failure.code in TOLD_TO_WAIT
            and not await self._budget.take_within(self._seconds_to_spare())
        ):
            raise failure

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
    send: Callable[[float], Coroutine[Any, Any, T]],
    timeout: float,
    *,
    may_hedge: Callable[[], bool],
    is_refusal: Callable[[T], bool],
) -> T:
    """Send a request, and copies of it in the second half of `timeout`. The first reply wins.

    NATS keeps giving a frozen worker its share of the messages, and a copy may reach another.
    Once a copy is out, a refusal counts only if no other reply comes: one worker may be refusing
    the copy while another serves the original. `send` is given the seconds that are left, and
    raises `TimeoutError` after them.
    """
    deadline = time.monotonic() + timeout
    delay = max(timeout / 2, _EARLIEST_HEDGE_SECONDS)
    interval = delay / _HEDGES
    requests = [asyncio.create_task(send(timeout))]
    pending, refusals = set(requests), []
    try:
        while pending:
            done, pending = await asyncio.wait(
                pending, timeout=delay, return_when=asyncio.FIRST_COMPLETED
            )
            for request in done:
                if isinstance(request.exception(), TimeoutError):
                    continue
                if not is_refusal(reply := request.result()):
                    return reply
                refusals.append(reply)
            delay, left = interval * random.uniform(0.7, 1.1), deadline - time.monotonic()
            if not (done or refusals) and left > 0 and may_hedge():
                requests.append(asyncio.create_task(send(left)))
                pending.add(requests[-1])
    finally:
        for request in requests:
            if not (request.cancel() or request.cancelled()):
                # asyncio logs an exception that nobody has read.
                request.exception()
    if refusals:
        return refusals[0]
    raise TimeoutError
