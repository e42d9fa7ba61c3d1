"""Send to agents. Whatever is sent unasked may be lost, so agents also ask by themselves."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Final

from msgspec.structs import replace

from capneg._bus import Bus
from capneg_schemas import subjects
from capneg_schemas.messages import Header, Message
from capneg_schemas.records import Revocation
from capneg_schemas.replies import Reply, RevocationNews, Revoked
from capneg_workers.gathering import Gathering
from capneg_workers.keyring import Keyring
from capneg_workers.telemetry import Telemetry

_REVOCATIONS_AT_ONCE: Final = 500


def as_told(revocation: Revocation) -> Revoked:
    return Revoked(revocation.grant_id, revocation.expires_at, revocation.reason)


class Herald:
    """It sends by the first of `buses` that is connected."""

    def __init__(self, buses: Sequence[Bus], keyring: Keyring, telemetry: Telemetry) -> None:
        self._buses = buses
        self._keyring = keyring
        self._telemetry = telemetry
        self._decided = Gathering(self._ring_decisions)

    def sign(self, reply: Reply, to: Header | Message | None = None) -> bytes:
        """`to` is the message that it answers. Raises InvalidInput if it is too large."""
        key, echoed = self._keyring.identity, to or reply
        stamped = replace(
            reply, kid=key.public.thumbprint, nonce=echoed.nonce, deadline=echoed.deadline
        )
        frame = key.frame("reply", stamped)
        self._buses[0].check_size(frame, "the reply")
        return frame

    def send(self, subject: str, frame: bytes) -> None:
        """While NATS is down it is lost, and the agent asks again."""
        for bus in self._buses:
            if bus.is_connected:
                bus.post(subject, frame)
                return

    def flush(self) -> None:
        for bus in self._buses:
            bus.write_posted()

    def push(self, agent: str, topic: subjects.Push, news: Reply) -> None:
        self.send(subjects.to_agent(agent, topic), self.sign(news))

    def ring(self, bell: subjects.Bell, *agents: str, about: str = "") -> None:
        for agent in dict.fromkeys(agents):
            self.send(subjects.to_agent(agent, bell), about.encode())

    def ring_decision(self, *agents: str) -> None:
        """One bell stands for all of an agent's decisions in a few milliseconds."""
        self._decided.add(agents)

    def _ring_decisions(self, parties: list[tuple[str, ...]]) -> None:
        self.ring("bell.decision", *chain.from_iterable(parties))

    def announce(self, revocations: Iterable[Revocation]) -> None:
        by_provider = defaultdict(list)
        for revocation in revocations:
            by_provider[revocation.provider].append(revocation)
        for provider, all_of_them in by_provider.items():
            for start in range(0, len(all_of_them), _REVOCATIONS_AT_ONCE):
                batch = all_of_them[start : start + _REVOCATIONS_AT_ONCE]
                self.push(provider, "revocations", RevocationNews(tuple(map(as_told, batch))))
            self._telemetry.record_revocations("pushed", all_of_them)
            self.ring("bell.change", provider, *(each.requester for each in all_of_them))
