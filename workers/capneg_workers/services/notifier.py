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
_REPEAT_SECONDS: Final = 0.1


def as_revoked(revocation: Revocation) -> Revoked:
    return Revoked(revocation.grant_id, revocation.expires_at, revocation.reason, revocation.cause)


class Notifier:
    """It sends on the first of `buses` that is connected."""

    def __init__(self, buses: Sequence[Bus], keyring: Keyring, metrics: Metrics) -> None:
        self._buses = buses
        self._keyring = keyring
        self._metrics = metrics
        self._recent: dict[tuple[wire.Notification, str, str], bool] = {}
        """The notifications that have just gone, and whether each is due again."""
        self._repeating: asyncio.Task[None] | None = None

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
        """Tell agents or instances that there is something to ask for: a bell, in the protocol."""
        for agent in dict.fromkeys(agents):
            await self.send(wire.to_agent(agent, topic), about.encode())

    async def notify_soon(self, topic: wire.Notification, *agents: str, about: str = "") -> None:
        """Like `notify`, for what every negotiation causes. The first goes at once, and all its
        repeats of the next moment go as one."""
        for agent in dict.fromkeys(agents):
            is_repeat = self._recent[topic, agent, about] = (topic, agent, about) in self._recent
            if not is_repeat:
                self._repeating = self._repeating or asyncio.create_task(self._send_repeats())
                await self.send(wire.to_agent(agent, topic), about.encode())

    async def _send_repeats(self) -> None:
        while self._recent:
            await asyncio.sleep(_REPEAT_SECONDS)
            due = [bell for bell, is_repeated in self._recent.items() if is_repeated]
            self._recent = dict.fromkeys(due, False)
            for topic, agent, about in due:
                await self.notify(topic, agent, about=about)
        self._repeating = None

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
