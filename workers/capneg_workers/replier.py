"""Each message that a worker takes on is settled once: answered, turned away or dropped."""

import asyncio
import time
from typing import Final

from capneg_schemas.errors import InvalidInput
from capneg_schemas.replies import Decided, Failed, Reply
from capneg_workers.admission import header_of
from capneg_workers.arrivals import Arrival, OpenBundle
from capneg_workers.herald import Herald
from capneg_workers.refusals import Refusals
from capneg_workers.room import FULL_AT, IS_FULL
from capneg_workers.telemetry import Telemetry

_FULL_SECONDS: Final = 5
"""A refusal stands for a full audit until the gauge has been read again."""
_STRAGGLER_SECONDS: Final = 0.1


def invalid(error: InvalidInput) -> Failed:
    return Failed("invalid", error.code, error.problem, error.source, error.field)


class Replier:
    def __init__(self, herald: Herald, telemetry: Telemetry) -> None:
        self._herald = herald
        self._telemetry = telemetry
        self._refusals = Refusals(herald)
        self._unanswered: set[tuple[str, bytes]] = set()
        self._full_until = 0.0

    @property
    def has_only_one(self) -> bool:
        return len(self._unanswered) == 1

    def take_on(self, arrival: Arrival) -> bool:
        """False for a copy of what is still unanswered here: clients repeat when replies are slow,
        and serving each copy would keep them slow."""
        if arrival.reply:
            if (mark := arrival.mark) in self._unanswered:
                return False
            self._unanswered.add(mark)
        return True

    def settle(self, arrival: Arrival, reply: Reply | bytes | None) -> None:
        """Bytes are a reply that is signed already."""
        if isinstance(reply, Failed) and reply.error == "unavailable":
            self._count_failure(reply)
        if (bundle := arrival.bundle) is None or isinstance(reply, bytes):
            self._answer(arrival, reply)
            return
        bundle.settle(arrival.place, reply)
        if not bundle.open:
            self._close(bundle)
        elif isinstance(reply, Decided) and not bundle.is_watched:
            bundle.is_watched = True
            self._watch(bundle, was_open=None)

    def turn_away(self, arrival: Arrival, refusal: Failed) -> None:
        bundle = arrival.bundle
        if bundle:
            bundle.turned_away += 1
            if bundle.turned_away < bundle.size:
                self.settle(arrival, refusal)
                return
            arrival = bundle.whole
        self._count_failure(refusal)
        self._unanswered.discard(arrival.mark)
        if arrival.reply:
            self._refusals.send(refusal, arrival)

    def cause(self, claimed: str | None) -> str | None:
        """A requester repeats the code that it got, which does not tell a full audit apart."""
        if claimed == "store_unavailable" and (
            time.monotonic() < self._full_until or (self._telemetry.audit_fill or 0) >= FULL_AT
        ):
            return "audit_full"
        return claimed

    def _watch(self, bundle: OpenBundle, was_open: int | None) -> None:
        """The grants of a bundle do not wait for a slow negotiation, which is then sent again."""
        if bundle.open == was_open:
            self._close(bundle)
        elif bundle.open:
            loop = asyncio.get_running_loop()
            loop.call_later(_STRAGGLER_SECONDS, self._watch, bundle, bundle.open)

    def _close(self, bundle: OpenBundle) -> None:
        if reply := bundle.close():
            self._answer(bundle.whole, reply)

    def _answer(self, arrival: Arrival, reply: Reply | bytes | None) -> None:
        self._unanswered.discard(arrival.mark)
        if reply is None or not arrival.reply:
            return
        frame = reply if isinstance(reply, bytes) else self._sign(reply, arrival)
        self._herald.send(arrival.reply, frame)
        if arrival.kind == "bundle" or not self._unanswered:
            # So that its sender can go on while this worker does.
            self._herald.flush()

    def _sign(self, reply: Reply, arrival: Arrival) -> bytes:
        header = header_of(arrival.body)
        try:
            return self._herald.sign(reply, header)
        except InvalidInput as error:
            return self._herald.sign(invalid(error), header)

    def _count_failure(self, reply: Failed) -> None:
        if reply.code == "store_unavailable" and reply.message.startswith(IS_FULL):
            self._full_until = time.monotonic() + _FULL_SECONDS
            self._telemetry.count_failure("audit_full")
        # Waiting for the provider is an ordinary step of a handshake.
        elif reply.code != "awaiting_provider":
            self._telemetry.count_failure(reply.code)
