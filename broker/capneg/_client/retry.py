"""Retry transient failures with full jitter, under one overall deadline."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Container
from typing import Final, TypeVar

from capneg._client.channel import TOLD_TO_WAIT, NoAnswer
from capneg._client.retry_budget import RetryBudget
from capneg._tasks import pause
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.messages import MAX_TIMEOUT_SECONDS

DEFAULT_TIMEOUT: Final = 10.0

_FIRST_PATIENCE: Final = 2.0
_SHORTEST_ATTEMPT: Final = 0.05

T = TypeVar("T")


def check_timeout(timeout: float, field: str = "timeout") -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= MAX_TIMEOUT_SECONDS:
        problem = f"must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds"
        raise InvalidInput(problem, field=field)
    return timeout


async def with_retries(
    attempt: Callable[[float], Awaitable[T]],
    timeout: float,
    *,
    wake: asyncio.Event | None = None,
    final: Container[str] = (),
    budget: RetryBudget | None = None,
) -> T:
    """`attempt` is given the seconds that it may take. `wake` cuts a wait short, and the codes in
    `final` are not retried. A call with no `budget` has one of its own."""
    turns = budget or RetryBudget()
    end = time.monotonic() + timeout
    try:
        answer = await attempt(min(_FIRST_PATIENCE, max(0, timeout)))
    except Unavailable as error:
        if error.code in final:
            raise
        first = error
    else:
        turns.earn()
        return answer
    # Only now, as setting the retries up costs more than most calls do.
    return await _retry(first, attempt, end, wake, final, turns)


async def _retry(
    first: Unavailable,
    attempt: Callable[[float], Awaitable[T]],
    end: float,
    wake: asyncio.Event | None,
    final: Container[str],
    turns: RetryBudget,
) -> T:
    from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random_exponential

    backoff = wait_random_exponential(multiplier=0.05, max=1)
    patience = _FIRST_PATIENCE
    previous: Unavailable | None = None

    def spare() -> float:
        return end - time.monotonic() - _SHORTEST_ATTEMPT

    async def once() -> T:
        nonlocal patience, previous
        allowed = min(patience, max(0, end - time.monotonic()))
        try:
            if previous is None:
                raise first
            answer = await attempt(allowed)
        except Unavailable as error:
            if isinstance(error, NoAnswer) and error.code == "timeout":
                if previous and allowed < patience:
                    # Cut short by the deadline: the failure before it is the real cause.
                    raise previous from None
                patience *= 1.5
            previous = error
            raise
        turns.earn()
        return answer

    def wait(state: RetryCallState) -> float:
        return _wait_after(previous or first, backoff(state), spare(), is_woken=wake is not None)

    async def sleep(seconds: float) -> None:
        await pause(seconds, wake or asyncio.Event())
        if previous and previous.code in TOLD_TO_WAIT and not await turns.take(spare()):
            raise previous

    retrying = AsyncRetrying(
        retry=retry_if_exception(lambda e: isinstance(e, Unavailable) and e.code not in final),
        wait=wait,
        sleep=sleep,
        stop=lambda _: spare() <= 0,
        reraise=True,
    )
    return await retrying(once)


def _wait_after(error: Unavailable, backoff: float, latest: float, *, is_woken: bool) -> float:
    least = 0.0
    if error.code in TOLD_TO_WAIT:
        if error.retry_after > latest:
            raise error
        # Those who were refused together must not come back together.
        least = error.retry_after * random.uniform(1, 1.5)
    elif error.code == "awaiting_provider":
        # A provider that is thinking rings when it is done.
        least = error.retry_after
    elif error.code == "bus_unavailable" and is_woken:
        # So does the connection when it returns, which many calls that polled would only delay.
        least = 1
    return max(0, min(least + backoff, latest))
