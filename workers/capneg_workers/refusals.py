"""Turn a message away unread, for far less than serving it would cost."""

import time
from typing import Final

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg_schemas.replies import Failed
from capneg_workers.admission import header_of
from capneg_workers.arrivals import Arrival
from capneg_workers.gathering import Gathering
from capneg_workers.herald import Herald

OVERLOADED: Final = Failed(
    "unavailable", "overloaded", "the worker has too much to do", retry_after=0.25
)

_OWN_AT_ONCE: Final = 256
_SECONDS_EACH: Final = 0.01
_NOTICE_SECONDS: Final = 0.25


class Refusals:
    """Signing is most of a refusal's cost. So in a flood, those past a budget share one notice,
    which has a deadline of its own and no nonce."""

    def __init__(self, herald: Herald) -> None:
        self._herald = herald
        self._outgoing = Gathering(self._write)
        self._whole_at = 0.0
        self._notices: dict[str, tuple[float, bytes]] = {}

    def send(self, refusal: Failed, arrival: Arrival) -> None:
        self._outgoing.add((arrival.reply, self._frame(refusal, arrival.body)))

    def _write(self, replies: list[tuple[str, bytes]]) -> None:
        for subject, frame in replies:
            self._herald.send(subject, frame)

    def _frame(self, refusal: Failed, body: bytes) -> bytes:
        now = time.monotonic()
        if self._whole_at < now + _OWN_AT_ONCE * _SECONDS_EACH:
            self._whole_at = max(self._whole_at, now) + _SECONDS_EACH
            return self._herald.sign(refusal, header_of(body))
        stale_at, notice = self._notices.get(refusal.code, (0, b""))
        if now >= stale_at:
            general = replace(OVERLOADED, code=refusal.code, message="too many requests")
            notice = self._herald.sign(replace(general, deadline=now_millis() + 1000))
            self._notices[refusal.code] = now + _NOTICE_SECONDS, notice
        return notice
