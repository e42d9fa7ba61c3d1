"""Have the broker spend a call's budgets, and use up its confirmation."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Callable
from typing import Final

from capneg._client.channel import Channel
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._clock import now_millis
from capneg_schemas.calls import Dues
from capneg_schemas.confirmations import canonical_arguments
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.wire import Authorize, Done

_POLL_SECONDS: Final = (4, 6)
_CHECK_SECONDS: Final = 0.2


async def settle(
    channel: Channel,
    grant_id: str,
    tool: str,
    arguments: object,
    dues: Dues,
    wait: float,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Raises `Denied`, also if the broker cannot be reached.

    While it waits for a person it keeps calling `check`, which ends the wait by raising.
    """
    deadline = time.monotonic() + wait
    fields = {
        "grant_id": grant_id,
        # One for the whole wait, so that a late copy of an earlier message uses up nothing.
        "key": secrets.token_hex(16),
        "tool": tool,
        "amounts": {name: str(amount) for name, amount in dues.amounts.items()},
        "arguments": canonical_arguments(arguments) if dues.needs_confirmation else None,
    }

    async def ask() -> None:
        started = now_millis()
        await with_retries(
            lambda seconds: channel.ask(Authorize, Done, seconds, started=started, **fields),
            DEFAULT_TIMEOUT,
        )

    waiting: Denied | None = None
    while True:
        known = waiting.id if waiting else None
        # Watched from before the question, as the answer may come before the reply does.
        with channel.notifications.watch("bell.confirmation", about=known or "") as wake:
            try:
                return await ask()
            except Unavailable as error:
                if waiting is None:
                    problem = f"the call needs the broker, which cannot be reached: {error}"
                    raise Denied(problem, code="unconfirmed") from None
            except Denied as denial:
                if denial.code != "needs_confirmation":
                    raise
                waiting = denial
            if time.monotonic() >= deadline:
                raise waiting
            if waiting.id == known:
                await _pause(
                    min(deadline, time.monotonic() + random.uniform(*_POLL_SECONDS)), wake, check
                )
            else:
                await channel.subscribe_to("bell.confirmation")


async def _pause(until: float, wake: asyncio.Event, check: Callable[[], None]) -> None:
    while not wake.is_set() and (left := until - time.monotonic()) > 0:
        check()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wake.wait(), min(left, _CHECK_SECONDS))
    check()
