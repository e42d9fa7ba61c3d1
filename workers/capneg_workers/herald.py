"""Send to agents. Whatever is sent unasked may be lost, so agents also ask by themselves."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

import nats.errors
from msgspec.structs import replace

from capneg._bus import Bus
from capneg_schemas import subjects
from capneg_schemas.records import Revocation
from capneg_schemas.replies import Reply, RevocationNews, Revoked
from capneg_workers.keyring import Keyring
from capneg_workers.telemetry import Telemetry

_REVOCATIONS_AT_ONCE: Final = 500


def as_told(revocation: Revocation) -> Revoked:
    return Revoked(revocation.grant_id, revocation.expires_at, revocation.reason)


@dataclass(frozen=True)
class Herald:
    bus: Bus
    keyring: Keyring
    telemetry: Telemetry

    async def send(self, subject: str, reply: Reply) -> None:
        """Raises InvalidInput if it is too large, and what NATS raises if it is down."""
        key = self.keyring.identity
        frame = key.frame("reply", replace(reply, kid=key.public.thumbprint))
        self.bus.check_size(frame, "the reply")
        await self.bus.publish(subject, frame)

    async def push(self, agent: str, topic: subjects.Push, news: Reply) -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            await self.send(subjects.to_agent(agent, topic), news)

    async def ring(self, bell: subjects.Bell, *agents: str, about: str = "") -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            for agent in dict.fromkeys(agents):
                await self.bus.publish(subjects.to_agent(agent, bell), about.encode())

    async def announce(self, revocations: Iterable[Revocation]) -> None:
        by_provider = defaultdict(list)
        for revocation in revocations:
            by_provider[revocation.provider].append(revocation)
        for provider, all_of_them in by_provider.items():
            for start in range(0, len(all_of_them), _REVOCATIONS_AT_ONCE):
                batch = all_of_them[start : start + _REVOCATIONS_AT_ONCE]
                await self.push(provider, "revocations", RevocationNews(tuple(map(as_told, batch))))
            self.telemetry.record_revocations("pushed", all_of_them)
            await self.ring("bell.change", provider, *(each.requester for each in all_of_them))
