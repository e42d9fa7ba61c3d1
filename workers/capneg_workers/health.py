"""Whether a worker is alive, and whether it could grant now. Every check is a round trip."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Final

import nats.errors
from redis.exceptions import RedisClusterException, RedisError

from capneg._bus import Bus
from capneg_schemas import subjects
from capneg_schemas.errors import Error
from capneg_workers.store import DECISIONS, Store

Checks = dict[str, str]
"""For each thing checked, `OK` or what is wrong. It names no address."""

OK: Final = "ok"
PATIENCE_SECONDS: Final = 2
# No agent can have this name, and the subjects are too long for the workers' queue.
PROBE_INBOX: Final = subjects.from_agent("_worker", "probe")
_NOBODY: Final = subjects.inbox("_worker")


@dataclass
class Health:
    buses: Sequence[Bus]
    store: Store
    ping_redis: Callable[[], Awaitable[object]]
    is_draining: Callable[[], bool]

    async def liveness(self) -> Checks:
        return {"nats": await _result(self._bounce())}

    async def readiness(self) -> Checks:
        trips = {"nats": self._bounce(), "jetstream": self._ask_audit(), "redis": self.ping_redis()}
        results = await asyncio.gather(*map(_result, trips.values()))
        serving = {"worker": "draining" if self.is_draining() else OK}
        return dict(zip(trips, results, strict=True)) | serving

    async def _bounce(self) -> None:
        """The server's "no responders" comes back as a message, by the way that agents' messages
        come. A flush would succeed even with the connection's reader dead."""
        for bus in self.buses:
            with contextlib.suppress(nats.errors.NoRespondersError):
                await bus.request(_NOBODY, b"", PATIENCE_SECONDS)

    async def _ask_audit(self) -> None:
        with self.store.reaching():
            await self.store.jetstream.stream_info(DECISIONS)


async def _result(trip: Awaitable[object]) -> str:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await trip
    except TimeoutError:
        return "no answer"
    except (OSError, Error, RedisError, RedisClusterException, nats.errors.Error):
        return "failed"
    return OK
