"""Send replies. Each message that the worker accepts is answered, shed or dropped once."""

import math
from typing import Final

from cachetools import TTLCache
from msgspec.structs import replace

from capneg._clock import now_millis
from capneg._token_bucket import TokenBucket
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.wire import Failed, Reply
from capneg_workers.server.incoming import IncomingMessage, header_of
from capneg_workers.services.notifier import Notifier

OVERLOADED: Final = Failed(
    "unavailable", "overloaded", "the worker has too much to do", retry_after=0.25
)

_SIGNED_REFUSALS_PER_SECOND: Final = 100
_SIGNED_REFUSALS_BURST: Final = 256
_MAX_REPLY_SUBJECTS: Final = 16
_NOTICE_SECONDS: Final = 0.25


def failure(error: InvalidInput | Denied | Unavailable) -> Failed:
    match error:
        case InvalidInput():
            return Failed("invalid", error.code, error.problem, error.source, error.field)
        case Denied():
            return Failed(
                "denied",
                error.code,
                str(error),
                retry_after=error.retry_after,
                confirmation_id=error.id,
            )
        case Unavailable():
            return Failed("unavailable", error.code, str(error), retry_after=error.retry_after)


class Replier:
    def __init__(self, notifier: Notifier) -> None:
        self._notifier = notifier
        self._unanswered: dict[tuple[str, bytes], set[str]] = {}
        """The reply subjects of each message in hand, and of its copies."""
        self._signed_refusals = TokenBucket(_SIGNED_REFUSALS_PER_SECOND, _SIGNED_REFUSALS_BURST)
        self._notices: TTLCache[str, bytes] = TTLCache(math.inf, _NOTICE_SECONDS)

    def expect(self, incoming: IncomingMessage) -> bool:
        """False for a copy of a message that is still unanswered here: it gets that one's reply.

        Clients send copies when replies are slow, and serving each would keep them slow.
        """
        if not incoming.reply:
            return True
        subjects = self._unanswered.setdefault(incoming.identity, set())
        is_first = not subjects
        if len(subjects) < _MAX_REPLY_SUBJECTS:
            subjects.add(incoming.reply)
        return is_first

    async def reply(self, incoming: IncomingMessage, reply: Reply | None) -> None:
        """With None, the message is dropped."""
        if (subjects := self._take_subjects(incoming)) and reply is not None:
            frame = self._frame(reply, incoming)
            for subject in subjects:
                await self._notifier.send(subject, frame)

    async def shed(self, incoming: IncomingMessage, refusal: Failed) -> None:
        """Refuse a message unread, for far less than serving it would cost."""
        if subjects := self._take_subjects(incoming):
            is_own = self._signed_refusals.take()
            frame = self._frame(refusal, incoming) if is_own else self._shared_notice(refusal.code)
            for subject in subjects:
                await self._notifier.send(subject, frame)

    def _take_subjects(self, incoming: IncomingMessage) -> set[str]:
        if not incoming.reply:
            return set()
        return self._unanswered.pop(incoming.identity, {incoming.reply})

    def _shared_notice(self, code: str) -> bytes:
        """Signing is most of a refusal's cost, so in a flood many messages get this one reply. It
        has a deadline of its own, and no nonce."""
        if (frame := self._notices.get(code)) is None:
            deadline = now_millis() + 1000
            notice = replace(OVERLOADED, code=code, message="too many requests", deadline=deadline)
            frame = self._notices[code] = self._notifier.frame(notice)
        return frame

    def _frame(self, reply: Reply, incoming: IncomingMessage) -> bytes:
        header = incoming.message or header_of(incoming.body)
        try:
            return self._notifier.frame(reply, header, incoming.reply_key)
        except InvalidInput as too_large:
            return self._notifier.frame(failure(too_large), header, incoming.reply_key)
