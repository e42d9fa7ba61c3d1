"""Several negotiations under one signature. Each is queued, limited and decided as if it had come
alone, and they share one reply."""

from typing import Final

import msgspec

from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.messages import MAX_BUNDLE_BYTES, Bundle, Header
from capneg_schemas.replies import Bundled, Decided, Failed, Reply
from capneg_schemas.signing import PublicKey, body_of
from capneg_workers.registry import Member

_DECODER: Final = msgspec.json.Decoder(Bundle)


class Unbundled:
    def __init__(self, frame: bytes, bundle: Bundle) -> None:
        self.header = Header(bundle.v, bundle.nonce, bundle.deadline)
        self.bodies = [bytes(each) for each in bundle.messages]
        self._frame = frame
        self._replies: list[Decided | Failed | None] = [None] * len(self.bodies)
        self._open = len(self.bodies)
        self._checked: tuple[Member, PublicKey | None] | None = None

    @classmethod
    def of(cls, frame: bytes) -> "Unbundled | None":
        """None for what is no bundle, which is then refused like any other such message."""
        try:
            if len(frame) <= MAX_BUNDLE_BYTES:
                return cls(frame, _DECODER.decode(body_of(frame)))
        except UNREADABLE:
            pass
        return None

    def key_that_signed(self, sender: Member) -> PublicKey | None:
        if self._checked is None or self._checked[0] is not sender:
            self._checked = sender, sender.key_that_signed(self._frame)
        return self._checked[1]

    def settle(self, place: int, reply: Reply | None) -> Bundled | None:
        """Returns the whole reply, once each negotiation has its own or has been dropped."""
        self._replies[place] = reply if isinstance(reply, Decided | Failed) else None
        self._open -= 1
        return None if self._open else Bundled(tuple(self._replies))
