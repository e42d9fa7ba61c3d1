"""Retry transient failures with full jitter, under one overall deadline."""

import time
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from capneg._client.channel import NoAnswer
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.messages import MAX_TIMEOUT_SECONDS

DEFAULT_TIMEOUT: Final = 10.0

_FIRST_PATIENCE: Final = 2.0
_SHORTEST_ATTEMPT: Final = 0.05
_JITTER: Final = wait_random_exponential(multiplier=0.05, max=1)

T = TypeVar("T")


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= MAX_TIMEOUT_SECONDS:
        problem = f"must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds"
        raise InvalidInput(problem, field="timeout")
    return timeout


async def with_retries(attempt: Callable[[float], Awaitable[T]], timeout: float) -> T:
    """`attempt` is given the seconds that it may take."""
    end = time.monotonic() + timeout
    patience = _FIRST_PATIENCE
    previous: Unavailable | None = None

    def spare() -> float:
        return end - time.monotonic() - _SHORTEST_ATTEMPT

    async def once() -> T:
        nonlocal patience, previous
        allowed = min(patience, max(0, end - time.monotonic()))
        try:
            return await attempt(allowed)
        except Unavailable as error:
            if isinstance(error, NoAnswer) and error.code == "timeout":
                if previous and allowed < patience:
                    # Cut short by the deadline: the failure before it is the real cause.
                    raise previous from None
                patience *= 1.5
            previous = error
            raise

    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Unavailable),
        wait=lambda state: max(0, min(_JITTER(state), spare())),
        stop=lambda _: spare() <= 0,
        reraise=True,
    )
    return await retrying(once)
