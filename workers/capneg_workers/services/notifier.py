"""Authenticate and send messages to agents.

Nothing is kept for a reconnection. An agent repeats a request whose reply is lost, and also polls
for whatever a notification would have told it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

import nats.errors
from msgspec.structs import replace

from capneg._nats import Bus
from capneg_schemas import wire
from capneg_schemas.instances import address_of
from capneg_schemas.records import Revocation
from capneg_schemas.signing import MacKey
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
        self._just_sent: set[tuple[wire.Notification, str, str]] = set()
        """The notifications of this pass of the event loop."""

    def frame(
        self, reply: Reply, to: Header | Message | None = None, mac_key: MacKey | None = None
    ) -> bytes:
        """`to` is the message that it answers. Raises InvalidInput if it is too large."""
        key, echoed = self._keyring.identity, to or reply
        kid = "" if mac_key else key.public.thumbprint
        stamped = replace(reply, kid=kid, nonce=echoed.nonce, deadline=echoed.deadline)
        frame = mac_key.frame(stamped) if mac_key else key.frame("reply", stamped)
        self._buses[0].check_size(frame, "the reply")
        return frame

    async def send(self, subject: str, frame: bytes) -> None:
        for bus in self._buses:
            if bus.is_connected:
                try:  # noqa: SIM105 - `suppress` would cost a fifth of the sending
                    await bus.publish(subject, frame)
                except (OSError, nats.errors.Error):
                    pass
                return

    async def push(self, agent: str, topic: wire.Push, news: Reply) -> None:
        await self.send(wire.to_agent(agent, topic), self.frame(news))

    async def notify(self, topic: wire.Notification, *agents: str, about: str = "") -> None:
        """Tell agents or instances that there is something to ask for: a bell, in the protocol.

        Equal ones in one pass of the event loop go once. All that they tell of was stored before
        the pass began, so whoever asks after the first finds it.
        """
        for agent in agents:
            if (topic, agent, about) not in self._just_sent:
                if not self._just_sent:
                    asyncio.get_running_loop().call_soon(self._just_sent.clear)
                self._just_sent.add((topic, agent, about))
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
