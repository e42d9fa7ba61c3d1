"""The terms that a gateway checks messages against, from a signed grant or a local decision."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Final

from msgspec.structs import replace

from capneg._messages import printable
from capneg_schemas.decision import Agreement, holds
from capneg_schemas.errors import Denied

Item = tuple[str, object]
"""What a message uses, as the audit shows it: `("tool", "read_file")`."""

OBSERVING: Final = (
    "OBSERVING ONLY: what the grant denies is logged, and then LET THROUGH. "
    "Drop --observe to enforce it."
)

_WATCH_SECONDS: Final = 0.05

_log = logging.getLogger("capneg")


class Permit(ABC):
    def __init__(self, grant_id: str, holder: str, agreed: Agreement, *, observe: bool) -> None:
        self.grant_id = grant_id
        self.holder = holder
        self.agreed = agreed
        self.observe = observe

    @abstractmethod
    def confirm(self) -> None:
        """Raise `Denied` if it has expired or is revoked."""

    @abstractmethod
    def _note(self, items: Sequence[Item], denial: Denied | None, observed: bool) -> None: ...

    def record(self, items: Sequence[Item], denial: Denied | None = None) -> None:
        """Record an allowed message, or a refusal that `--observe` does not waive."""
        if denial:
            _log.warning("denied to %s: %s", self.holder, printable(str(denial)))
        self._note(items, denial, False)

    @contextlib.contextmanager
    def checking(self, *items: Item) -> Iterator[list[Item]]:
        """Record whether the block's checks pass, with the items that it adds to the list.

        Under `--observe`, a denial is recorded and then swallowed.
        """
        used = list(items)
        try:
            yield used
        except Denied as denial:
            if not self.observe:
                self.record(used, denial)
                raise
            _log.warning("OBSERVED, would deny to %s: %s", self.holder, printable(str(denial)))
            self._note(used, denial, True)
        else:
            self.record(used)

    def shows(self, kind: str, name: str) -> bool:
        """Whether a listing keeps the tool, skill or feature."""
        return self.observe or holds(self.agreed, kind, name)

    def require(self, kind: str, name: str) -> None:
        if not holds(self.agreed, kind, name):
            raise Denied(f"the grant does not cover {kind} {name[:200]!r}", code="not_granted")

    def require_size(self, size: int) -> None:
        if size > (most := self.agreed.limits.get("max_payload_bytes", size)):
            problem = f"the message has {size} bytes, above the agreed max_payload_bytes of {most}"
            raise Denied(problem, code="over_limit")

    async def lapse(self) -> Denied:
        """Wait until it expires or is revoked, and return the denial."""
        while True:
            try:
                self.confirm()
            except Denied as denial:
                return denial
            await asyncio.sleep(_WATCH_SECONDS)


def same_terms(first: Agreement, second: Agreement) -> bool:
    """Whether one could be the other's renewal."""
    return replace(first, ttl_seconds=second.ttl_seconds) == second
