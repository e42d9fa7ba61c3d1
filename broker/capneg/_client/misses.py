"""Tell the broker of a call that a provider turned out not to serve, for `find` to rank by.

The same report wakes a provider that has gone away since it gave the grant.
"""

import asyncio
import contextlib
from collections.abc import MutableMapping
from typing import Final, Literal
from weakref import WeakKeyDictionary

from cachetools import TTLCache

from capneg._client.channel import Channel
from capneg_schemas.errors import Error
from capneg_schemas.wire import Done, ReportMiss

MissCause = Literal["not_served", "unreachable", "waiting"]

_SECONDS_BETWEEN_REPORTS: Final = {"not_served": 10, "unreachable": 10, "waiting": 2}
_MOST_PROVIDERS: Final = 256
_TIMEOUT_SECONDS: Final = 2

_reported: Final[WeakKeyDictionary[Channel, dict[str, MutableMapping[str, None]]]] = (
    WeakKeyDictionary()
)
"""The providers that each connection has lately reported, by the cause."""
_sending: Final[set[asyncio.Task[None]]] = set()


def send_miss(
    channel: Channel, grant_id: str, provider: str, item: str | None, cause: MissCause
) -> None:
    """It returns at once and never raises. A report that fails, or comes too soon, is lost."""
    recent = _reported.setdefault(channel, {}).setdefault(
        cause, TTLCache(_MOST_PROVIDERS, _SECONDS_BETWEEN_REPORTS[cause])
    )
    if provider in recent or len(recent) >= _MOST_PROVIDERS:
        return
    recent[provider] = None

    async def send() -> None:
        fields = {"grant_id": grant_id, "provider": provider, "item": item, "cause": cause}
        with contextlib.suppress(Error):
            await channel.ask(ReportMiss, Done, _TIMEOUT_SECONDS, **fields)

    task = asyncio.create_task(send())
    _sending.add(task)
    task.add_done_callback(_sending.discard)
