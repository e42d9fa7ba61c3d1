"""What a holder knows of whether its grants stand, and of which keys are their provider's.

A replica enforces revocations, but one that was stolen or removed would not. So the holder asks the
broker too, beside its calls. A call waits for the answer only if nothing recent is known.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Final

from cachetools import FIFOCache

from capneg._client.channel import Channel
from capneg._client.orders import Ticket
from capneg._client.retry import with_retries
from capneg._tasks import end
from capneg_schemas.decision import in_baseline
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, CheckGrant, GrantStatus

_REFRESH_SECONDS: Final = 3.0
_CURRENT_SECONDS: Final = 5.0
"""The age past which an answer no longer lets a call go."""
_ASKING_SECONDS: Final = 1.5
_RETRY_SECONDS: Final = 2.0
_MAX_SILENCE: Final = 20.0
"""Above a guard's default, so that an honest replica denies, and records that, first."""
_MOST_GRANTS: Final = 8192
_MOST_KEYS: Final = 256


@dataclass
class _Status:
    """Its times are Unix seconds, since a token's and a voucher's are."""

    confirmed_at: float
    ending: Denied | None = None
    asking: asyncio.Task[None] | None = None
    error: Error | None = None
    """Why the last check failed, if it did."""
    failing_since: float = 0
    failed_at: float = 0


class GrantMonitor:
    """For one provider. `keys_in_use` gives those of the replicas that the holder talks to."""

    def __init__(
        self,
        channel: Channel,
        keys_in_use: Callable[[], Iterable[str]],
        on_ending: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._keys_in_use = keys_in_use
        self._on_ending = on_ending
        self._grants: FIFOCache[str, _Status] = FIFOCache(_MOST_GRANTS)
        self._vouched_at: FIFOCache[str, float] = FIFOCache(_MOST_KEYS)
        self.ended_keys: FIFOCache[str, float] = FIFOCache(_MOST_KEYS)
        """Each with the time at which that was heard. One that is forgotten is asked about anew."""
        self._tasks: set[asyncio.Task[None]] = set()

    def has_ended(self, key: str, vouched_at: float) -> bool:
        """A voucher from after the end shows an instance whose credentials were renewed late."""
        return vouched_at < self.ended_keys.get(key, -math.inf) + CLOCK_SKEW_SECONDS

    def vouch(self, key: str, at: float) -> None:
        """The broker took the key for the provider's at that time."""
        if not self.has_ended(key, at):
            self.ended_keys.pop(key, None)
        if _age(at) < self._key_age(key):
            self._vouched_at[key] = at

    def ending(self, ticket: Ticket) -> Denied | None:
        """Why the grant is over, if it is known to be."""
        return self._status(ticket).ending

    def is_current(self, ticket: Ticket, key: str) -> bool:
        """Whether the broker has lately answered about both, or has lately failed to."""
        status = self._status(ticket)
        age = max(_age(status.confirmed_at), self._key_age(key))
        if age > _REFRESH_SECONDS:
            self.refresh(ticket)
        return min(age, _age(status.failed_at)) < _CURRENT_SECONDS

    def needs_voucher(self, ticket: Ticket, key: str, greeted_at: float) -> bool:
        """Whether an outage has begun with the key long unchecked, as after its last grant ended.

        That time is not the broker's silence, and the replica has a later voucher to show it.
        """
        status = self._status(ticket)
        if status.error is None:
            return False
        age = min(self._key_age(key), _age(greeted_at))
        return age > _age(status.failing_since) + _CURRENT_SECONDS

    def doubt(self, ticket: Ticket, key: str, tool: str | None) -> Denied | None:
        """Why a call may not go on while the broker does not answer. The rule is a guard's."""
        status = self._status(ticket)
        if (error := status.error) is None or _age(status.failed_at) > _CURRENT_SECONDS:
            return None
        if self._channel.clock.earliest() > ticket.expires_at + CLOCK_SKEW_SECONDS:
            return Denied("the grant has expired", code="expired")
        silence = max(self._key_age(key), _age(status.failing_since))
        if silence <= _MAX_SILENCE:
            return None
        if isinstance(error, Unavailable) and (agreed := ticket.agreed) and agreed.baseline:
            tools = [tool] if tool else agreed.baseline.tools
            if any(in_baseline(agreed, each, silence) for each in tools):
                return None
        problem = f"the broker has not confirmed {ticket.provider} for {silence:.0f} s: {error}"
        return Denied(problem, code="unconfirmed")

    def refresh(self, ticket: Ticket) -> None:
        """Ask in the background, if that is due."""
        status = self._status(ticket)
        if status.asking or status.ending or _age(status.failed_at) < _RETRY_SECONDS:
            return
        ages = _age(status.confirmed_at), *map(self._key_age, self._keys_in_use())
        if max(ages) > _REFRESH_SECONDS:
            status.asking = asyncio.create_task(self._ask(ticket, status))
            self._tasks.add(status.asking)
            status.asking.add_done_callback(self._tasks.discard)

    async def wait(self, ticket: Ticket, seconds: float) -> None:
        """For the question that `is_current` has raised."""
        if asking := self._status(ticket).asking:
            await asyncio.wait([asking], timeout=min(seconds, _ASKING_SECONDS))
        else:
            await asyncio.sleep(min(seconds, _REFRESH_SECONDS / 10))

    async def close(self) -> None:
        await end(*self._tasks)

    def _status(self, ticket: Ticket) -> _Status:
        try:
            return self._grants[ticket.grant_id]
        except KeyError:
            return self._grants.setdefault(ticket.grant_id, _Status(ticket.issued_at))

    def _key_age(self, key: str) -> float:
        try:
            return _age(self._vouched_at[key])
        except KeyError:
            return math.inf

    async def _ask(self, ticket: Ticket, status: _Status) -> None:
        keys, sent = tuple(self._keys_in_use()), time.time()
        ask = partial(
            self._channel.ask, CheckGrant, GrantStatus, grant_id=ticket.grant_id, keys=keys
        )
        try:
            answer = await with_retries(ask, _ASKING_SECONDS)
        except Error as error:
            if error.code == "unknown_grant":
                status.ending = self._unknown(ticket)
            # A question during which the program blocked its loop shows nothing.
            elif _age(sent) < 3 * _ASKING_SECONDS:
                if _age(status.failed_at) > _MAX_SILENCE:
                    status.failing_since = sent
                status.error, status.failed_at = error, time.time()
        else:
            status.confirmed_at, status.error, status.failed_at = sent, None, 0
            if answer.revoked is not None:
                status.ending = Denied(f"the grant is revoked: {answer.revoked}", code="revoked")
            self.ended_keys.update(dict.fromkeys(answer.ended_keys, time.time()))
            for key in set(keys).difference(answer.ended_keys):
                self.vouch(key, sent)
        finally:
            status.asking = None
        if status.ending:
            self._on_ending()

    def _unknown(self, ticket: Ticket) -> Denied:
        if time.time() > ticket.expires_at - CLOCK_SKEW_SECONDS:
            return Denied("the grant has expired", code="expired")
        return Denied("the grant is void: the broker no longer knows it", code="revoked")


def _age(moment: float) -> float:
    """A clock that was set back makes nothing last longer."""
    return abs(time.time() - moment)
