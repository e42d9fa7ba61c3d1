"""What `find` returns, and the reports of missed calls that order it."""

import asyncio
import contextlib
from collections.abc import MutableMapping
from typing import Final
from weakref import WeakKeyDictionary

from cachetools import TTLCache

from capneg._client.channel import Channel
from capneg._client.negotiation import Grant
from capneg_schemas.errors import Error
from capneg_schemas.wire import Done, Found, Match, ReportMiss

_SECONDS_BETWEEN_REPORTS: Final = 10
_MOST_PROVIDERS: Final = 256
_TIMEOUT_SECONDS: Final = 2

_reports: Final[WeakKeyDictionary[Channel, MutableMapping[str, None]]] = WeakKeyDictionary()
"""The providers that each connection has lately reported."""
_sending: Final[set[asyncio.Task[None]]] = set()


class Matches(list[Match]):
    """The best first. If it is empty, `why` says why, and `refusals` has the nearest providers."""

    def __init__(self, found: Found) -> None:
        super().__init__(found.matches)
        self.why = found.why
        self.refusals = list(found.refusals)


def report_miss(grant: Grant, item: str) -> None:
    """Tell the broker that the provider did not serve `tool:NAME` or `skill:NAME` of the grant.

    It returns at once and never raises. A report that cannot be sent, or comes too soon, is lost.
    """
    if (channel := grant._origin.channel) is None:
        return
    recent = _reports.setdefault(channel, TTLCache(_MOST_PROVIDERS, _SECONDS_BETWEEN_REPORTS))
    if grant.provider in recent or len(recent) >= _MOST_PROVIDERS:
        return
    recent[grant.provider] = None

    async def send() -> None:
        fields = {"grant_id": grant.id, "provider": grant.provider, "item": item}
        with contextlib.suppress(Error):
            await channel.ask(ReportMiss, Done, _TIMEOUT_SECONDS, **fields)

    task = asyncio.create_task(send())
    _sending.add(task)
    task.add_done_callback(_sending.discard)
