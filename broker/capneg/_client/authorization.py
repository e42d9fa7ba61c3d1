"""Have the broker spend a call's budgets, and use up its confirmation."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Final
from weakref import WeakValueDictionary

from capneg._client.channel import Channel
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._clock import now_millis
from capneg_schemas.calls import Dues
from capneg_schemas.confirmations import canonical_arguments
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.wire import Authorize, Done

_POLL_SECONDS: Final = (4, 6)
_CHECK_SECONDS: Final = 0.2
_MOST_OF_A_LINEAGE: Final = 16
_MOST_OF_A_HOLDER: Final = 32
_LONGEST_TURN_SECONDS: Final = 0.25
"""So that a frozen worker holds up only the calls that were sent to it."""
_LEAST_ASKING_SECONDS: Final = 2
_REPLY_SECONDS: Final = 0.5
"""The broker spends nothing in the last of a call's time, when its reply might come too late."""


class Authorizer:
    """`clock` gives the broker's time or a later one, in Unix seconds."""

    def __init__(self, channel: Channel, clock: Callable[[], float]) -> None:
        self._channel = channel
        self._clock = clock
        self._turns: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    async def settle(
        self,
        grant_id: str,
        tool: str,
        arguments: object,
        dues: Dues,
        wait: float,
        check: Callable[[], None],
        context: Mapping[str, object] | None,
        whose: tuple[str, str],
    ) -> None:
        """Raises `Denied`, also if the broker cannot be reached.

        While it waits for a person it keeps calling `check`, which ends the wait by raising.
        """
        channel, deadline = self._channel, time.monotonic() + wait
        fields = {
            "grant_id": grant_id,
            # One for the whole wait, so that a late copy of an earlier message uses up nothing.
            "key": secrets.token_hex(16),
            "tool": tool,
            "amounts": {name: str(amount) for name, amount in dues.amounts.items()},
        }
        if dues.needs_confirmation:
            fields["arguments"] = canonical_arguments(arguments)
            fields["context"] = canonical_arguments(context)
        waiting: Denied | None = None
        while True:
            known = waiting.id if waiting else None
            # Watched from before the question, as the answer may come before the reply does.
            with channel.notifications.watch("bell.confirmation", about=known or "") as wake:
                try:
                    return await self._ask(fields, whose)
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
                        min(deadline, time.monotonic() + random.uniform(*_POLL_SECONDS)),
                        wake,
                        check,
                    )
                else:
                    await channel.subscribe_to("bell.confirmation")

    async def _ask(self, fields: dict[str, Any], whose: tuple[str, str]) -> None:
        end = time.monotonic() + DEFAULT_TIMEOUT
        async with self._turn(whose):
            left = end - time.monotonic()
            until = int((self._clock() + left - _REPLY_SECONDS) * 1000)
            fields = fields | {"started": now_millis(), "until": until}
            await with_retries(
                lambda seconds: self._channel.ask(Authorize, Done, seconds, **fields), left
            )

    @contextlib.asynccontextmanager
    async def _turn(self, whose: tuple[str, str]) -> AsyncIterator[None]:
        """A worker serves a provider's messages in order. So a burst waits here, behind itself."""
        with contextlib.ExitStack() as held:
            try:
                async with asyncio.timeout(DEFAULT_TIMEOUT - _LEAST_ASKING_SECONDS):
                    for key, most in (whose, _MOST_OF_A_LINEAGE), (whose[0], _MOST_OF_A_HOLDER):
                        turns = self._turns.setdefault(key, asyncio.Semaphore(most))
                        await turns.acquire()
                        held.callback(turns.release)
            except TimeoutError:
                raise Unavailable("too many of this holder's calls wait for it") from None
            timer = asyncio.get_running_loop().call_later(_LONGEST_TURN_SECONDS, held.close)
            held.callback(timer.cancel)
            yield


async def _pause(until: float, wake: asyncio.Event, check: Callable[[], None]) -> None:
    while not wake.is_set() and (left := until - time.monotonic()) > 0:
        check()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wake.wait(), min(left, _CHECK_SECONDS))
    check()
