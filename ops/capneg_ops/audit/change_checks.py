"""Check the chain of changes, and that what is in force is what they have put there."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from capneg_ops.audit.changes import (
    ENTRY_SUBJECT,
    as_change,
    is_sealed,
    keys_digest,
    policy_subject,
    recorded_changes,
)
from capneg_ops.audit.keys import AuditKeys
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import BrokerKeys
from capneg_workers import CHANGES, CONFIG, KEYS, Registry, Store, StreamEntry, StreamReader

Fault = tuple[Literal["edited", "missing", "reordered", "copied", "untrusted", "damaged"], str]


class ChangeVerifier:
    """`positions` are the sequences to expect. With no seal in `keys`, it checks only links."""

    def __init__(self, keys: AuditKeys, positions: range) -> None:
        self.count = 0
        self._keys = keys
        self._positions = positions
        self._digests: dict[int, str] = {}
        self._places: dict[str, int] = {}
        self._policies: set[str] = set()
        self._unsealed: list[int] = []
        self._broken_links: list[tuple[int, str]] = []
        self._last: str | None = "" if positions.start == 1 else None
        """What the next entry must name. None if that is not known, or was reported already."""

    def check(self, stored: StreamEntry) -> Iterator[Fault]:
        sequence, name = stored.sequence, digest(stored.data)
        if sequence in self._digests or sequence not in self._positions:
            yield "copied", f"change {sequence} is there twice, or is outside the header's range"
        self._digests[sequence] = name
        if stored.subject != ENTRY_SUBJECT:
            if stored.subject != policy_subject(name):
                yield "edited", f"change {sequence} is not the policy that it is filed as"
            self._policies.add(name)
            return
        last, self._last = self._last, None
        if (original := self._places.setdefault(name, sequence)) != sequence:
            yield "copied", f"change {sequence} is a copy of change {original}"
            return
        try:
            entry = as_change(stored)
        except InvalidInput as error:
            yield "damaged", f"change {sequence} cannot be read: {error.problem}"
            return
        if self._keys.seals and not is_sealed(stored, self._keys.seals_at(stored.time)):
            if is_sealed(stored, self._keys.seals_at(0)):
                yield "untrusted", f"change {sequence} is under a seal that had been replaced"
            else:
                self._unsealed.append(sequence)
            return
        self._last = name
        self.count += not entry.ends
        if last not in (None, entry.previous):
            self._broken_links.append((sequence, entry.previous))
        if entry.policy and entry.policy not in self._policies and self._positions.start == 1:
            yield "missing", f"the policy of change {sequence} is gone"

    def expect(self, stored: StreamEntry) -> Iterator[Fault]:
        """Require an entry of an earlier export to be here, unchanged. Call it after `check`."""
        is_here = self._digests.get(stored.sequence) == digest(stored.data)
        if not is_here and stored.sequence >= self._positions.start:
            yield "missing", f"change {stored.sequence} of the earlier export is gone"

    def expect_digest(self, certified: str | None) -> Iterator[Fault]:
        if certified and certified != log_digest(self._digests):
            yield "missing", "its changes are not all those that the controller certified"

    def finish(self, *, is_seal_known: bool = True) -> Iterator[Fault]:
        """An entry does not name its signer, so only a known seal tells that it was edited."""
        if is_seal_known:
            for sequence in self._unsealed:
                yield "edited", f"change {sequence} is not what the operator's seal has signed"
        elif self._unsealed:
            yield "untrusted", "its changes are under a seal that is not known; see --keys"
        for gap in gaps(self._positions, sorted(self._digests)):
            yield "missing", f"changes {gap.start} to {gap.stop - 1} are gone"
        for sequence, previous in self._broken_links:
            if not previous or previous in self._places:
                yield "reordered", f"change {sequence} does not follow the entry that it names"
            else:
                yield "missing", f"the entry before change {sequence} is gone"


def log_digest(digests: dict[int, str]) -> str:
    """Of the entries' digests, by their sequences."""
    return digest(encode(sorted(digests.items())))


def gaps(positions: range, present: Sequence[int]) -> Iterator[range]:
    """`present` is in order."""
    inside = (each for each in present if each in positions)
    pairs = itertools.pairwise((positions.start - 1, *inside, positions.stop))
    return (range(low + 1, high) for low, high in pairs if high > low + 1)


class _Write(NamedTuple):
    """A change that may have stored `value`, between two sequences. None is any value."""

    value: str | None
    begun_at: int
    ended_at: int
    is_done: bool


def _is_explained(value: str | None, writes: Sequence[_Write], read_at: int) -> bool:
    """Whether one of them stored it, and was not over before a later one replaced it.

    Where no write is certain, the value may be from before changes were recorded.
    """
    certain = [each.begun_at for each in writes if each.is_done and each.ended_at <= read_at]
    latest = max(certain, default=0)
    return not certain or any(w.value in (None, value) and w.ended_at >= latest for w in writes)


async def unrecorded_changes(store: Store, keys: AuditKeys) -> list[str]:
    """How the policy and the broker's list of keys differ from what the last changes left.

    `keys` are as from `known_keys`. A policy from before changes were recorded passes.
    """
    read_at, registry = await StreamReader(store, CHANGES).last_sequence(), Registry(store)
    try:
        policy = (await registry.policy()).digest if await registry.has_policy() else None
        listed, _ = await store.load(CONFIG, KEYS, BrokerKeys)
    except InvalidInput as error:
        return [str(error)]
    list_digest = await keys_digest(store)
    policies: list[_Write] = []
    lists: list[_Write] = []
    listed_at = math.inf
    async for change in recorded_changes(store, keys):
        entry, span = change.entry, (change.sequence, change.ended_at or change.sequence)
        if entry.policy and entry.outcome != "refused":
            policies.append(_Write(entry.policy, *span, is_done=entry.outcome == "done"))
        if entry.keys or entry.outcome == "unfinished":
            lists.append(_Write(entry.keys, *span, is_done=bool(entry.keys)))
        if entry.keys == list_digest:
            listed_at = entry.time / 1000
    found = []
    if not _is_explained(policy, policies, read_at):
        recorded = [each.value for each in policies if each.is_done][-1]
        found.append(
            f"the policy in force is {policy or 'gone'}, but the last change set {recorded}"
        )
    if not _is_explained(list_digest, lists, read_at):
        found.append("the broker's list of keys is not the one that the last change left")
    # A rotation that is under way may have retired a key since it was listed.
    vouched = {k.key for k in keys.broker if k.retired_at is None or k.retired_at > listed_at}
    return found + [
        f"the broker's list has the key {each.key}, which is retired or was never the operator's"
        for each in (listed.keys if listed else ())
        if each.key not in vouched
    ]
