"""Messages as they came. Each negotiation of a bundle is queued, limited and decided as if it had
come alone, and they share one reply."""

from collections.abc import Mapping
from typing import Final

import msgspec

from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.errors import InvalidInput
from capneg_schemas.messages import MAX_BUNDLE_BYTES, Bundle
from capneg_schemas.replies import Bundled, Decided, Failed, Reply
from capneg_workers.registry import Member

_BUNDLE: Final = msgspec.json.Decoder(Bundle)


class Arrival(msgspec.Struct, frozen=True):
    """`agent` and `kind` are its subject's, and `reply` is in its inbox.

    One from a bundle has a `place` there, and no `frame` of its own.
    """

    agent: str
    kind: str
    reply: str
    frame: bytes
    body: bytes
    headers: Mapping[str, str]
    bundle: "OpenBundle | None" = None
    place: int = 0

    @property
    def mark(self) -> tuple[str, bytes]:
        """The same for its copies: the reply subject, and enough of the signature."""
        return self.reply, self.frame[:32]


class OpenBundle:
    def __init__(self, whole: Arrival, count: int) -> None:
        self.whole = whole
        self.checked: tuple[Member, Member | InvalidInput] | None = None
        """The enrolment that it was held against, and its signer or why it is refused."""
        self.size = self.open = count
        self.turned_away = 0
        self.is_watched = False
        self._replies: list[Decided | Failed | None] = [None] * count
        self._is_closed = False

    def settle(self, place: int, reply: Reply | None) -> None:
        self._replies[place] = reply if isinstance(reply, Decided | Failed) else None
        self.open -= 1

    def close(self) -> Reply | None:
        """The whole reply, the first time."""
        was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return None
        if self.checked is None or isinstance(self.checked[1], InvalidInput):
            for each in self._replies:
                if isinstance(each, Failed) and each.error == "invalid":
                    return each
        return Bundled(tuple(self._replies))


def unbundled(whole: Arrival) -> list[Arrival]:
    """What is no sound bundle stays whole, and is refused like any other such message."""
    if len(whole.frame) > MAX_BUNDLE_BYTES:
        return [whole]
    try:
        bodies = _BUNDLE.decode(whole.body).messages
    except UNREADABLE:
        return [whole]
    bundle = OpenBundle(whole, len(bodies))
    return [
        Arrival(whole.agent, "negotiate", whole.reply, b"", bytes(body), {}, bundle, place)
        for place, body in enumerate(bodies)
    ]
