"""What a restore must not bring back: the keys, members, issuers and tokens that have ended.

Only ends and holds are carried over from the store that is replaced, as a thief may have written
the rest. Where the two stores differ on what someone may do, neither is believed.
"""

import contextlib
import time
from pathlib import Path
from typing import Final, TypeVar

from msgspec.structs import replace

from capneg._files import write_json
from capneg_ops.admin.broker_keys import list_keys
from capneg_ops.admin.folder import Folder
from capneg_ops.admin.instance_ends import Bar
from capneg_ops.admin.repair import repair
from capneg_ops.admin.trust import Trust
from capneg_ops.admin.users import EndedUser, ended_users, note_end
from capneg_ops.audit.changes import recording
from capneg_ops.audit.keys import AuditKeys, keys_of, known_keys, replace_seal
from capneg_ops.jetstream import readable_values
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.instances import Instance
from capneg_schemas.operators import ROOT, OperatorRecord
from capneg_schemas.records import Enrolment, Hold, Holds
from capneg_workers import (
    ACCESS,
    AGENTS,
    CONFIG,
    INSTANCES,
    Registry,
    Store,
    StreamReader,
    stream_of,
)

T = TypeVar("T")

_REASON: Final = "it was removed after the backup"


class _Replaced(Stored, frozen=True):
    """Each only grows, as the backup may be newer than the store that it replaces."""

    keys: AuditKeys
    users: dict[str, EndedUser] = {}
    agent_keys: dict[str, int] = {}
    """As in `Enrolment.earlier_keys`."""
    removed: dict[str, int] = {}
    """When each agent was."""
    reused: dict[str, int] = {}
    """As in `Enrolment.reused_at`."""
    labels: dict[str, tuple[dict[str, str], ...]] = {}
    holds: frozenset[Hold] = frozenset()
    trust: dict[str, tuple[Trust | None, ...]] = {}
    """None for a damaged one."""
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
            with contextlib.suppress(Error):  # A store past repair must still be replaceable.
                await repair(store, self._root, known.keys, is_quick=True)
            with contextlib.suppress(InvalidInput):
                known = replace(known, keys=known.keys | await known_keys(store, self._root))
            known = replace(known, holds=known.holds.union(await _readable_holds(store)))
        if stream_of(AGENTS) in present:
            agents = (await readable_values(store, AGENTS, ">", Enrolment)).values()
            keys = {key: end for each in agents for key, end in each.earlier_keys.items()}
            removed = {each.name: each.removed_at for each in agents if each.removed_at}
            known = replace(
                known,
                agent_keys=known.agent_keys | keys,
                removed=known.removed | removed,
                reused=known.reused
                | {
                    e.name: max(e.reused_at, known.reused.get(e.name, 0))
                    for e in agents
                    if e.reused_at
                },
                labels=_with(known.labels, {each.name: each.labels for each in agents}),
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
            stored = {e.subject.removeprefix(f"$KV.{ACCESS}."): e.data async for e in entries}
            deleted = {key for key, data in stored.items() if not data}
            known = replace(
                known,
                users=known.users | await ended_users(store),
                bars=known.bars | _later(bars, known.bars),
                operators=known.operators.union(operators.values()),
                trust=_with(known.trust, {key: trust.get(key) for key in stored}),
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
            steps = []
            for key, trust in (await readable_values(store, ACCESS, "trust.*", Trust)).items():
                is_changed = any(each != trust for each in known.trust.get(key, ()))
                if (is_changed or key in known.untrusted) and not trust.removed_at:
                    await store.put(ACCESS, key, replace(trust, removed_at=now))
                    steps += [] if key in known.untrusted else [f"capneg trust add {trust.name}"]
            bars = await readable_values(store, ACCESS, "bar.*", Bar)
            for key, bar in _later(known.bars, bars).items():
                await store.put(ACCESS, key, bar)
            for key, instance in known.instances.items():
                await store.put(INSTANCES, key, instance)
            steps += [*await self._end_agents(store, now), *await self._end_operators(store, now)]
        if self._file:
            self._file.unlink()
        return steps

    async def _end_agents(self, store: Store, now: int) -> list[str]:
        known, steps = self._known, []
        agents = await readable_values(store, AGENTS, ">", Enrolment)
        holds = {(each.agent, each.provider): each for each in known.holds if each.agent in agents}
        for name, old in agents.items():
            grace = {
                k: min(end, known.agent_keys.get(k, end)) for k, end in old.earlier_keys.items()
            }
            new = replace(old, earlier_keys=grace)
            if old.removed_at:
                continue
            is_reused = known.reused.get(name, 0) > (old.reused_at or 0)
            if is_reused or known.removed.get(name, -1) >= old.enrolled_at:
                async with self._recording(store, "agent.remove", agent=name, reason=_REASON):
                    await store.put(
                        AGENTS, name, replace(new, removed_at=known.removed.get(name, now))
                    )
                steps += (
                    [f"capneg enroll {name}"] if is_reused and name not in known.removed else []
                )
                continue
            # A label can forbid as well as allow, so no choice of them is the safe one.
            if any(each != old.labels for each in known.labels.get(name, ())):
                steps.append(f"capneg label {name}")
                if (name, None) not in holds:
                    holds[name, None] = Hold(name, None, "its labels were restored", now * 1000)
                    steps.append(f"capneg lift {name}")
            if old.nats_user in known.users or old.public_key in known.agent_keys:
                users = old.earlier_users | {old.nats_user: now}
                new = replace(
                    new, public_key="", nats_user="", earlier_keys={}, earlier_users=users
                )
                half = {"name": name, "public_key": "", "nats_user": ""}
                async with self._recording(store, "agent.end_key", agent=half):
                    await store.put(AGENTS, name, new)
                steps.append(f"capneg rotate agent {name}")
            elif new != old:
                await store.put(AGENTS, name, new)
        for hold in holds.values():
            await self._hold(store, hold)
        return steps

    async def _hold(self, store: Store, hold: Hold) -> None:
        held = await _readable_holds(store)
        if any((each.agent, each.provider) == (hold.agent, hold.provider) for each in held):
            return
        details = {"agent": hold.agent, "provider": hold.provider, "reason": hold.reason}
        async with self._recording(store, "agent.hold", **details):
            with contextlib.suppress(InvalidInput):  # Then the repair adds it.
                await Registry(store).edit_holds(lambda old: Holds((*old.holds, hold)))

    def _recording(
        self, store: Store, action: str, **details: object
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """The restored log lacks what is carried over, and a repair goes by that log."""
        return recording(store, self._root, replace(ROOT, through="restore"), action, details)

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


async def _readable_holds(store: Store) -> tuple[Hold, ...]:
    return (await readable_values(store, CONFIG, "holds", Holds)).get("holds", Holds()).holds


def _later(bars: dict[str, Bar], than: dict[str, Bar]) -> dict[str, Bar]:
    return {key: bar for key, bar in bars.items() if key not in than or than[key].time < bar.time}


def _with(seen: dict[str, tuple[T, ...]], found: dict[str, T]) -> dict[str, tuple[T, ...]]:
    return seen | {key: (*seen.get(key, ()), value) for key, value in found.items()}


def _in_use(keys: AuditKeys, among: tuple[str, ...] = ()) -> tuple[str, ...]:
    live = (each.key for each in keys.broker if each.retired_at is None)
    if found := tuple(key for key in live if key in among or not among):
        return found
    raise InvalidInput(
        "these credentials have only retired keys of the broker's; restore with the folder as it "
        "was after the last rotation, or run `capneg rotate worker` first"
    )
