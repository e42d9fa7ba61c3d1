"""Whose each task and context is. What is not remembered is nobody's, so forgetting only denies."""

import hashlib
import logging
from collections import OrderedDict
from typing import Final, Literal

from capneg._gateway.a2a.media import members_of

MOST_REMEMBERED: Final = 200_000

Kind = Literal["task", "context"]

# No agent has this name. It holds the ids that were given to two, so that neither gets one back.
_NOBODY: Final = ""

_log = logging.getLogger("capneg")


class Owners:
    """An owner is a holder's name, and so outlasts each of its grants."""

    def __init__(self, most: int = MOST_REMEMBERED) -> None:
        self._most = most
        self._owner: dict[bytes, str] = {}
        self._held: dict[str, OrderedDict[bytes, None]] = {}

    def owns(self, holder: str, kind: Kind, name: str) -> bool:
        key = _key(kind, name)
        if self._owner.get(key) != holder:
            return False
        self._held[holder].move_to_end(key)
        return True

    def count_tasks(self, holder: str) -> int:
        return sum(key.startswith(b"t") for key in self._held.get(holder, ()))

    def claim(self, holder: str, kind: Kind, name: str) -> bool:
        """False if it was ever another's. It is then nobody's, as it may hold either's work."""
        key = _key(kind, name)
        if (owner := self._owner.setdefault(key, holder)) != holder:
            if owner != _NOBODY:
                problem = "the agent gave the %s id %r to both %s and %s, so it is now nobody's"
                _log.warning(problem, kind, name[:200], owner, holder)
                self._forget(key)
                self.claim(_NOBODY, kind, name)
            return False
        self._held.setdefault(holder, OrderedDict())[key] = None
        if len(self._owner) > self._most:
            self._forget_one()
        return True

    def _forget_one(self) -> None:
        # The greediest pays, so that it cannot push the others' tasks out.
        holder = max(self._held, key=lambda each: len(self._held[each]))
        self._forget(next(iter(self._held[holder])))

    def _forget(self, key: bytes) -> None:
        holder = self._owner.pop(key)
        del self._held[holder][key]
        if not self._held[holder]:
            del self._held[holder]


def named_in(result: object) -> list[tuple[Kind, str]]:
    """The task and the context that the answer to a message belongs to, in either version."""
    outer = members_of(result)
    wrappers = [
        key for key in ("task", "message", "statusUpdate", "artifactUpdate") if key in outer
    ]
    if wrappers:
        event, is_task = members_of(outer[wrappers[0]]), wrappers[0] == "task"
    else:
        event, is_task = outer, "status" in outer and "taskId" not in outer
    found: list[tuple[Kind, object]] = [
        ("task", event.get("id" if is_task else "taskId")),
        ("context", event.get("contextId")),
    ]
    return [(kind, name) for kind, name in found if isinstance(name, str) and name]


def _key(kind: Kind, name: str) -> bytes:
    """Of one size, however long the agent's ids are. It starts with the initial of its kind."""
    return kind[0].encode() + hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:16]
