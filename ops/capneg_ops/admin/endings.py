"""What a restore must not bring back: the keys, members, issuers and tokens that have ended.

Only ends are carried over from the store that is replaced, as a thief may have written the rest.
"""

import contextlib
import time
from pathlib import Path

from msgspec.structs import replace

from capneg._files import write_json
from capneg_ops.admin.broker_keys import list_keys
from capneg_ops.admin.folder import Folder
from capneg_ops.admin.instance_ends import Bar
from capneg_ops.admin.trust import Trust
from capneg_ops.admin.users import EndedUser, ended_users, note_end
from capneg_ops.audit.changes import recording
from capneg_ops.audit.keys import AuditKeys, keys_of, known_keys, replace_seal
from capneg_ops.jetstream import readable_values
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.instances import Instance
from capneg_schemas.operators import ROOT, OperatorRecord
from capneg_schemas.records import Enrolment
from capneg_workers import (
    ACCESS,
    AGENTS,
    CONFIG,
    INSTANCES,
    Store,
    StreamReader,
    stream_of,
)


class _Replaced(Stored, frozen=True):
    """Each only grows, as the backup may be newer than the store that it replaces."""

    keys: AuditKeys
    users: dict[str, EndedUser] = {}
    agent_keys: dict[str, int] = {}
    """As in `Enrolment.earlier_keys`."""
    removed: dict[str, int] = {}
    """When each agent was."""
    operators: frozenset[OperatorRecord] = frozenset()
    untrusted: frozenset[str] = frozenset()
    bars: dict[str, Bar] = {}
    instances: dict[str, Instance] = {}
    """Those that were cut off."""


class Endings:
    """The folder keeps them meanwhile, for a restore that is cut short and run again."""

    def __init__(self, root: OperatorCredentials, folder: Folder | None) -> None:
        self._root = root
        self._file: Path | None = None
        self._known = _Replaced(keys_of(root))
        if folder and folder.state.exists():
            state, self._file = folder.keys(), folder.restoring
            if self._file.exists():
                self._known = decode_stored(self._file.read_bytes(), _Replaced, str(self._file))
            self._known = replace(
                self._known,
                keys=keys_of(root) | state.history | self._known.keys,
                users=self._known.users | dict.fromkeys(state.ended_users, EndedUser(0, None)),
            )

    async def read(self, store: Store, present: list[str]) -> None:
        """From the store that is about to be deleted."""
        known = self._known
        if stream_of(CONFIG) in present:
            await store.open_bucket(CONFIG)
            with contextlib.suppress(InvalidInput):
                known = replace(known, keys=known.keys | await known_keys(store, self._root))
        if stream_of(AGENTS) in present:
            agents = (await readable_values(store, AGENTS, ">", Enrolment)).values()
            keys = {key: end for each in agents for key, end in each.earlier_keys.items()}
            removed = {each.name: each.removed_at for each in agents if each.removed_at}
            known = replace(
                known, agent_keys=known.agent_keys | keys, removed=known.removed | removed
            )
        if stream_of(INSTANCES) in present:
            instances = await readable_values(store, INSTANCES, ">", Instance)
            ended = {key: each for key, each in instances.items() if each.ended_at}
            known = replace(known, instances=known.instances | ended)
        if stream_of(ACCESS) in present:
            bars = await readable_values(store, ACCESS, "bar.*", Bar)
            operators = await readable_values(store, ACCESS, "operator.*", OperatorRecord)
            trust = await readable_values(store, ACCESS, "trust.*", Trust)
            entries = StreamReader(store, stream_of(ACCESS)).read(f"$KV.{ACCESS}.trust.*")
            deleted = {
                e.subject.removeprefix(f"$KV.{ACCESS}.") async for e in entries if not e.data
            }
            known = replace(
                known,
                users=known.users | await ended_users(store),
                bars=known.bars | _later(bars, known.bars),
                operators=known.operators.union(operators.values()),
                untrusted=known.untrusted | deleted | {k for k in trust if trust[k].removed_at},
            )
        _in_use(known.keys)
        self._known = known
        if self._file:
            write_json(self._file, known)

    async def apply(self, store: Store) -> list[str]:
        """To the restored store. Returns what the operator has to make anew."""
        known, root, now = self._known, self._root, int(time.time())
        async with recording(store, root, ROOT, "store.restore", {}):
            keys = known.keys
            with contextlib.suppress(InvalidInput):
                keys |= await known_keys(store, root)
            # The backup can retire a key, but it adds none to those in use.
            in_use = _in_use(keys, among=_in_use(known.keys))
            await list_keys(store, in_use)
            with contextlib.suppress(InvalidInput):  # `rotate` repairs what the backup has damaged.
                holder = replace(root, broker=replace(root.broker, keys=in_use))
                await replace_seal(store, keys, holder)
            for user, ended in known.users.items():
                await note_end(store, user, ended)
            for key, trust in (await readable_values(store, ACCESS, "trust.*", Trust)).items():
                if key in known.untrusted and not trust.removed_at:
                    await store.put(ACCESS, key, replace(trust, removed_at=now))
            bars = await readable_values(store, ACCESS, "bar.*", Bar)
            for key, bar in _later(known.bars, bars).items():
                await store.put(ACCESS, key, bar)
            for key, instance in known.instances.items():
                await store.put(INSTANCES, key, instance)
            steps = [*await self._end_agents(store, now), *await self._end_operators(store, now)]
        if self._file:
            self._file.unlink()
        return steps

    async def _end_agents(self, store: Store, now: int) -> list[str]:
        known, steps = self._known, []
        for name, old in (await readable_values(store, AGENTS, ">", Enrolment)).items():
            grace = {
                k: min(end, known.agent_keys.get(k, end)) for k, end in old.earlier_keys.items()
            }
            new = replace(old, earlier_keys=grace)
            if old.removed_at:
                continue
            if known.removed.get(name, -1) >= old.enrolled_at:
                new = replace(new, removed_at=known.removed[name])
            elif old.nats_user in known.users or old.public_key in known.agent_keys:
                users = old.earlier_users | {old.nats_user: now}
                new = replace(
                    new, public_key="", nats_user="", earlier_keys={}, earlier_users=users
                )
                steps.append(f"capneg rotate agent {name}")
            if new != old:
                await store.put(AGENTS, name, new)
        return steps

    async def _end_operators(self, store: Store, now: int) -> list[str]:
        """Also one whose role differs, as nothing says which of the two is the later."""
        known, steps = self._known, []
        for key, old in (
            await readable_values(store, ACCESS, "operator.*", OperatorRecord)
        ).items():
            others = [each for each in known.operators if each.name == old.name and each != old]
            is_removed = any((each.removed_at or -1) >= old.issued_at for each in others)
            is_changed = old.nats_user in known.users or any(e.key == old.key for e in others)
            if not old.removed_at and (is_removed or is_changed):
                await store.put(ACCESS, key, replace(old, removed_at=now))
                await note_end(store, old.nats_user, EndedUser(0, None))
                steps += [] if is_removed else [f"capneg operator add {old.name}"]
        return steps


def _later(bars: dict[str, Bar], than: dict[str, Bar]) -> dict[str, Bar]:
    return {key: bar for key, bar in bars.items() if key not in than or than[key].time < bar.time}


def _in_use(keys: AuditKeys, among: tuple[str, ...] = ()) -> tuple[str, ...]:
    live = (each.key for each in keys.broker if each.retired_at is None)
    if found := tuple(key for key in live if key in among or not among):
        return found
    raise InvalidInput(
        "these credentials have only retired keys of the broker's; restore with the folder as it "
        "was after the last rotation, or run `capneg rotate worker` first"
    )
