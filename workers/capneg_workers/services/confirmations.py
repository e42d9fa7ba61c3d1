"""Follow the confirmations: notify both agents, and erase arguments that no longer wait.

An operator's credentials cannot reach agents, so each worker announces the answers that it reads.
"""

import contextlib
from dataclasses import dataclass
from typing import Final

from capneg._clock import now_millis
from capneg._tasks import pause
from capneg_schemas.errors import Error
from capneg_workers.services.notifier import Notifier
from capneg_workers.store.confirmations import Confirmations
from capneg_workers.telemetry.metrics import Metrics

_IDLE_SECONDS: Final = 2
_WAITING_SECONDS: Final = 0.25
_NEWS_MILLIS: Final = 30_000


@dataclass(frozen=True)
class ConfirmationMonitor:
    confirmations: Confirmations
    notifier: Notifier
    metrics: Metrics

    async def run(self) -> None:
        while True:
            with contextlib.suppress(Error):
                await self._look()
            seconds = _WAITING_SECONDS if self.confirmations.requests else _IDLE_SECONDS
            await pause(seconds, self.confirmations.has_news)

    async def _look(self) -> None:
        over, news = await self.confirmations.refresh(), self.confirmations.news
        self.metrics.confirmations_waiting = len(self.confirmations.requests)
        while news:
            record = news.popleft()
            if is_answer := record.state in ("confirmed", "refused"):
                over.append(record)
            if record.is_announced and record.time > now_millis() - _NEWS_MILLIS:
                await self.notifier.notify("bell.decision", record.address, record.provider)
                if is_answer:
                    await self.notifier.notify(
                        "bell.confirmation", record.provider, about=record.id
                    )
        for request in over:
            await self.confirmations.erase_arguments(request)
