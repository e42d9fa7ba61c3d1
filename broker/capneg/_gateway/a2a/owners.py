"""Who owns each of the agent's tasks and contexts. The broker keeps that, for all replicas.

An owner is a permit's `address`, and so outlasts each of its grants. An id that the broker does not
know is nobody's, so losing an entry can only deny a call.

A context id that a client chose never reaches the agent, where it could be anyone's. The agent
gets a UUID that is derived from it and the owner, and the client's id is that one's alias.
"""

import contextlib
import hashlib
import logging
import re
import time
import uuid
from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

from cachetools import LRUCache

from capneg._client import Agent, ask_broker, earliest_time
from capneg._upstream import encode
from capneg_schemas import wire
from capneg_schemas.errors import Unavailable
from capneg_schemas.wire import Owner

Kind = Literal["task", "context"]
Named = tuple[Kind, str]

OWN_SECONDS: Final = 10.0
"""How long a holder's own id is cached: another replica may find that it is nobody's."""
_OTHERS_SECONDS: Final = 3600.0
_MOST_CACHED: Final = 100_000
_DERIVED: Final = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-8[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")

_log = logging.getLogger("capneg")


class Context(NamedTuple):
    """What a holder means by a context id. `id` is the agent's."""

    id: str
    standing: Literal["own", "new", "taken"]
    """It is taken if the agent has given the holder's spelling to another."""


class TaskOwners:
    """A method that has to ask the broker raises `Unavailable` while that is away."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._cache: LRUCache[str, tuple[Owner, float]] = LRUCache(_MOST_CACHED)

    async def check_broker(self) -> None:
        """With workers that cannot keep owners, every reply to a message would wait for ever."""
        try:
            await self.count_tasks(self._agent.name)
        except Unavailable as error:
            problem = f"{error}; if the workers are older than this gateway, upgrade them first"
            raise Unavailable(problem, code=error.code) from None

    async def own_tasks(self, holder: str, tasks: Sequence[str]) -> set[str]:
        owners = await self._look_up(holder, [("task", task) for task in tasks])
        return {task for (_, task), owner in owners.items() if owner.holder == holder}

    async def count_tasks(self, holder: str) -> int:
        """At least as many as the holder owns."""
        return (await ask_broker(self._agent, wire.CountTasks, wire.TaskCount, holder=holder)).count

    async def context(self, holder: str, name: str) -> Context:
        derived: Named = ("context", _derived_id(self._agent.name, holder, name))
        literal: Named = ("context", name)
        # One that is cached settles it, so that a conversation costs no look-up for each message.
        cached = [each for each in (derived, literal) if self._is_cached_as_own(holder, each)]
        owners = await self._look_up(holder, cached or [derived, literal])
        for each in (derived, literal):
            if each in owners and owners[each].holder == holder:
                return Context(each[1], "own")
        # A derived id is not said to be taken: anyone could work it out, and so learn of its use.
        other = owners.get(literal)
        return Context(derived[1], "taken" if other and other.holder and not other.alias else "new")

    async def aliases(self, holder: str, contexts: Sequence[str]) -> dict[str, str]:
        """What the holder calls those of the agent's context ids that stand for its own choice."""
        named: list[Named] = [("context", each) for each in contexts if _DERIVED.fullmatch(each)]
        owners = (await self._look_up(holder, named)).items()
        return {name: o.alias for (_, name), o in owners if o.holder == holder and o.alias}

    async def claim(self, holder: str, ids: Sequence[Named], alias: str | None = None) -> None:
        """An id that was ever another's becomes nobody's, as it may hold either's work."""
        if due := [each for each in ids if not self._is_cached_as_own(holder, each)]:
            await self._claim(holder, due, alias)

    def is_lost(self, holder: str, task: str) -> bool:
        """Whether this replica has learnt that the task is not the holder's."""
        owner, _ = self._cache.get(key_of("task", task), (None, 0))
        return owner is not None and owner.holder != holder

    async def _claim(self, holder: str, ids: Sequence[Named], alias: str | None = None) -> None:
        claimed = tuple(wire.Claimed(key_of(kind, name), kind, alias) for kind, name in ids)
        asked = time.monotonic()
        reply = await ask_broker(self._agent, wire.Claim, wire.Owners, holder=holder, ids=claimed)
        for (kind, name), owner in zip(ids, reply.owners, strict=True):
            before, _ = self._cache.get(key_of(kind, name), (None, 0))
            if owner and not owner.holder and (before is None or before.holder):
                problem = "the agent gave the %s id %r to %s and to another, so it is now nobody's"
                _log.warning(problem, kind, name[:200], holder)
            self._remember((kind, name), owner, asked)

    async def _look_up(self, holder: str, ids: Sequence[Named]) -> dict[Named, Owner]:
        """Those that were ever claimed. One that was not is never cached: it may be any moment."""
        found = {each: owner for each in ids if (owner := self._cached(holder, each))}
        due = [each for each in dict.fromkeys(ids) if each not in found]
        for start in range(0, len(due), wire.MAX_LOOKED_UP):
            batch, asked = due[start : start + wire.MAX_LOOKED_UP], time.monotonic()
            keys = tuple(key_of(*each) for each in batch)
            reply = await ask_broker(self._agent, wire.LookUp, wire.Owners, keys=keys)
            answers = zip(batch, reply.owners, strict=True)
            found |= {each: o for each, told in answers if (o := self._remember(each, told, asked))}
        await self._keep_longer(holder, {each: found[each] for each in due if each in found})
        return found

    async def _keep_longer(self, holder: str, owners: dict[Named, Owner]) -> None:
        """An id that its holder still uses must not age out of the broker's store."""
        stored_by = earliest_time(self._agent) - wire.RECLAIM_SECONDS
        old = [each for each, o in owners.items() if o.holder == holder and o.time < stored_by]
        if old:
            with contextlib.suppress(Unavailable):
                await self._claim(holder, old[: wire.MAX_CLAIMED])

    def _remember(self, named: Named, owner: Owner | None, asked: float) -> Owner | None:
        """Returns what is now known. An answer may be overtaken by that to a later question."""
        key = key_of(*named)
        known, since = self._cache.get(key, (None, asked))
        if known and since > asked and (owner is None or owner.holder):
            return known
        if owner:
            self._cache[key] = owner, asked
        return owner

    def _cached(self, holder: str, named: Named) -> Owner | None:
        owner, since = self._cache.get(key_of(*named), (None, 0))
        seconds = OWN_SECONDS if owner and owner.holder == holder else _OTHERS_SECONDS
        return owner if time.monotonic() - since < seconds else None

    def _is_cached_as_own(self, holder: str, named: Named) -> bool:
        return (owner := self._cached(holder, named)) is not None and owner.holder == holder


def key_of(*parts: object) -> str:
    """Of one size, however long the ids are."""
    return hashlib.sha256(encode(parts)).hexdigest()[:32]


def _derived_id(provider: str, holder: str, name: str) -> str:
    """A UUID, as some agents take no other id. Version 8 is that of UUIDs with a custom layout."""
    digits = key_of("derived", provider, holder, name)
    return str(uuid.UUID(f"{digits[:12]}8{digits[13:16]}8{digits[17:]}"))
