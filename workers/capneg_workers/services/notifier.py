"""Sign and send messages to agents.

Nothing is kept for a reconnection. An agent repeats a request whose reply is lost, and also polls
for whatever a notification would have told it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

import nats.errors
from msgspec.structs import replace

from capneg._nats import Bus
from capneg_schemas import wire
from capneg_schemas.instances import address_of
from capneg_schemas.records import Revocation
from capneg_schemas.wire import Header, Message, Reply, RevocationNews, Revoked
from capneg_workers.store.keys import Keyring
from capneg_workers.telemetry.metrics import Metrics

_REVOCATIONS_AT_ONCE: Final = 500


def as_revoked(revocation: Revocation) -> Revoked:
    return Revoked(revocation.grant_id, revocation.expires_at, revocation.reason, revocation.cause)


class Notifier:
    """It sends on the first of `buses` that is connected."""

    def __init__(self, buses: Sequence[Bus], keyring: Keyring, metrics: Metrics) -> None:
        self._buses = buses
        self._keyring = keyring
        self._metrics = metrics

    def sign(self, reply: Reply, to: Header | Message | None = None) -> bytes:
        """`to` is the message that it answers. Raises InvalidInput if it is too large."""
        key, echoed = self._keyring.identity, to or reply
        stamped = replace(
            reply, kid=key.public.thumbprint, nonce=echoed.nonce, deadline=echoed.deadline
        )
        frame = key.frame("reply", stamped)
        self._buses[0].check_size(frame, "the reply")
        return frame

    async def send(self, subject: str, frame: bytes) -> None:
        if bus := next((each for each in self._buses if each.is_connected), None):
            with contextlib.suppress(OSError, nats.errors.Error):
                await bus.publish(subject, frame)

    async def push(self, agent: str, topic: wire.Push, news: Reply) -> None:
        await self.send(wire.to_agent(agent, topic), self.sign(news))

    async def notify(self, topic: wire.Notification, *agents: str, about: str = "") -> None:
        """Tell agents or instances that there is something to ask for: a bell, in the protocol."""
        for agent in dict.fromkeys(agents):
            await self.send(wire.to_agent(agent, topic), about.encode())

    async def announce(self, revocations: Iterable[Revocation]) -> None:
        """Push the revocations to their providers' guards, and notify both parties."""
        by_provider = defaultdict(list)
        for revocation in revocations:
            by_provider[revocation.provider].append(revocation)
        for provider, all_of_them in by_provider.items():
            for start in range(0, len(all_of_them), _REVOCATIONS_AT_ONCE):
                batch = all_of_them[start : start + _REVOCATIONS_AT_ONCE]
                await self.push(
                    provider, "revocations", RevocationNews(tuple(map(as_revoked, batch)))
                )
            self._metrics.record_revocations("pushed", all_of_them)
            holders = (address_of(each.requester, each.instance) for each in all_of_them)
            await self.notify("bell.change", provider, *holders)
