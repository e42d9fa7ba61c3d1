"""Repair the entries that a service has damaged.

NATS does not check a reply subject, so a worker can have JetStream's own answer stored under any
key. Whatever needs that entry then fails. It gets its last good value, or else the one that the
recorded changes left. Where neither is known, it gets one that allows nothing.
"""

import contextlib
import sys
from typing import Any, Final

from msgspec import Raw
from msgspec.structs import replace
from nats.js import api
from nats.js.kv import KV_DEL, KV_OP

from capneg._clock import now_millis
from capneg_ops.admin.broker_keys import listing
from capneg_ops.admin.instance_ends import Bar
from capneg_ops.admin.users import ENDED_SUBJECT
from capneg_ops.audit.changes import ChangeEntry, kept_policy, recorded_changes, recording
from capneg_ops.audit.keys import AuditKeys, keys_of, known_keys, replace_seal
from capneg_ops.jetstream import readable_values, stream_names
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.documents import agent_name
from capneg_schemas.encoding import Stored, encode, format_of
from capneg_schemas.errors import InvalidInput
from capneg_schemas.operators import ROOT, OperatorRecord
from capneg_schemas.records import (
    Approved,
    Enrolment,
    Epoch,
    Epochs,
    Hold,
    Holds,
    Partitions,
    Roster,
    StoredDocument,
)
from capneg_workers import (
    ACCESS,
    AGENTS,
    APPROVALS,
    ARGUMENTS,
    BUDGETS,
    CONFIG,
    DECISIONS,
    DOCUMENTS,
    GAPS,
    INSTANCES,
    KEYS,
    LEASES,
    OWNERS,
    PARTITIONS,
    PROBES,
    RECEIPTS,
    ROSTERS,
    WORK,
    WORKERS_BUCKETS,
    Gaps,
    Store,
    StreamEntry,
    StreamReader,
    stream_of,
)

_BUCKETS: Final = (AGENTS, CONFIG, INSTANCES, ACCESS, *WORKERS_BUCKETS)
"""Enrolments come before the holds, which depend on them."""
_EXPIRING: Final = (ARGUMENTS, LEASES, OWNERS, RECEIPTS, WORK)
"""Without its entry, a lease would have new budgets and a task another owner. So damage stays."""
_LARGE: Final = (*_EXPIRING, BUDGETS, DOCUMENTS)
_RECORDED: Final = "has the value that the recorded changes left"

_Mended = tuple[Stored | None, str]
"""A value, or None to delete the key; and what to tell the operator."""
_LEAST: Final[dict[str, _Mended]] = {
    # Deleted, it would trust whatever the provider advertises next.
    APPROVALS: (Approved({}), "no tool of it counts as approved until `capneg approve`"),
    ROSTERS: (Roster(), "is empty until the provider advertises again"),
    PROBES: (None, "is deleted; probe the provider again"),
}


async def repair(
    store: Store, root: OperatorCredentials, history: AuditKeys, *, is_quick: bool = False
) -> list[str]:
    """Returns what was damaged, and what became of it. `history` is the folder's.

    A quick one leaves out the buckets that grow with the traffic.
    """
    buckets = [each for each in _BUCKETS if not (is_quick and each in _LARGE)]
    found = [each for bucket in buckets for each in await _damaged(store, bucket)]
    if not found:
        return []
    known = history | keys_of(root)
    with contextlib.suppress(InvalidInput):
        known |= await known_keys(store, root)
    changes = [each.entry async for each in recorded_changes(store, known)]
    changes = [each for each in changes if each.outcome != "refused"]
    findings = []
    async with recording(store, root, ROOT, "store.repair", {"entries": len(found)}):
        for bucket, entry, good in found:
            key = entry.subject.removeprefix(f"$KV.{bucket}.")
            if good:
                await _overwrite(store, entry, good)
                end = "has its last good value again"
            elif bucket == BUDGETS:
                await _lose_meter(store, entry)
                end = "budgets count as after a loss of the store; see `capneg budgets`"
            elif bucket in _EXPIRING:
                end = "what needs it fails until it expires; use a new lease, task or call"
            elif (bucket, key) == (CONFIG, "policy") and not await _policy(store, changes):
                # Deleted, it would give way to any file that `--policy` names.
                end = "nothing is granted until you run `capneg policy set FILE`"
            else:
                value, end = await _mended(store, root, bucket, key, changes)
                await _overwrite(store, entry, encode(value) if value else b"")
                if (bucket, key) == (CONFIG, "key-history"):
                    await replace_seal(store, known, root)
            place = f" in {bucket}" if bucket in WORKERS_BUCKETS else ""
            findings.append(f"{key[:200]!r}{place} was damaged, and {end}")
        await store.sync(*{stream_of(bucket) for bucket, _, _ in found})
    return findings


async def _damaged(store: Store, bucket: str) -> list[tuple[str, StreamEntry, bytes]]:
    """Each with its bucket, and its last good value if the bucket still has one."""
    stream = StreamReader(store, stream_of(bucket))
    bad: dict[str, StreamEntry] = {}
    async for entry in stream.read(f"$KV.{bucket}.>"):
        # A controller mends the ended users. Only it can tell whether one was ended.
        if entry.subject.startswith(f"{ENDED_SUBJECT}.") or await _is_good(store, bucket, entry):
            bad.pop(entry.subject, None)
        else:
            bad[entry.subject] = entry
    good: dict[str, bytes] = {}
    if bad:  # A second pass, so that not all values need be in memory.
        async for entry in stream.read(f"$KV.{bucket}.>"):
            if entry.subject in bad and await _is_good(store, bucket, entry):
                good[entry.subject] = entry.data
    return [(bucket, entry, good.get(subject, b"")) for subject, entry in bad.items()]


async def _is_good(store: Store, bucket: str, entry: StreamEntry) -> bool:
    try:
        if entry.data or not await _is_deletion(store, bucket, entry):
            format_of(entry.data, entry.subject)
    except InvalidInput:
        return False
    return True


async def _lose_meter(store: Store, entry: StreamEntry) -> None:
    now = now_millis()
    await store.edit(CONFIG, GAPS, Gaps, lambda held: replace(held or Gaps(), lost=now))
    with store.reaching():  # Workers take a deletion's marker for damage.
        await store.jetstream.purge_stream(stream_of(BUDGETS), subject=entry.subject)


async def _is_deletion(store: Store, bucket: str, entry: StreamEntry) -> bool:
    with store.reaching():
        message = await store.jetstream.get_msg(stream_of(bucket), entry.sequence)
    return KV_OP in (message.headers or {})


async def _overwrite(store: Store, entry: StreamEntry, data: bytes) -> None:
    """Not through the bucket, which takes fewer keys than a reply subject can name."""
    headers = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(entry.sequence)}
    with store.reaching():
        deleting = {} if data else {KV_OP: KV_DEL}
        await store.jetstream.publish(entry.subject, data, headers=headers | deleting)


async def _mended(
    store: Store, root: OperatorCredentials, bucket: str, key: str, changes: list[ChangeEntry]
) -> _Mended:
    now = now_millis()
    if bucket == AGENTS:
        with contextlib.suppress(InvalidInput):
            if enrolment := _enrolment(agent_name(key, "name"), changes):
                return enrolment, _RECORDED
            removed = Enrolment(key, "", {}, "", now // 1000, removed_at=now // 1000)
            return removed, "counts as removed; `capneg enroll --force` takes the name again"
    elif bucket == ACCESS and key.startswith("operator."):
        ended = OperatorRecord(
            name=key.removeprefix("operator."),
            role="viewer",
            key="",
            token_key="",
            nats_user="",
            issued_at=now // 1000,
            removed_at=now // 1000,
        )
        return ended, "counts as removed; `capneg operator add` takes the name again"
    elif bucket == ACCESS and key.startswith("bar."):
        bar = Bar(time=now, reason="its entry was damaged", token_expires_at=sys.maxsize)
        return bar, "bars its subject until it has a token with a later `iat`"
    elif bucket == CONFIG:
        if key == "policy":
            return await _policy(store, changes), _RECORDED
        if key == "holds":
            return await _holds(store, changes)
        if key in (KEYS, "key-history"):
            return listing(root.broker.keys, None) if key == KEYS else None, "has the folder's keys"
        if key == "epochs":
            return Epochs((Epoch(now, now, now, "the epochs were damaged"),)), "every grant is void"
        if key == GAPS:
            return Gaps(lost=now), "budgets count as after a loss of the store"
        if key == PARTITIONS:
            count = sum(name.startswith(DECISIONS) for name in await stream_names(store))
            return Partitions(((0, count),) if count > 1 else ()), "has every stream of decisions"
    return _LEAST.get(bucket, (None, "is deleted"))


async def _policy(store: Store, changes: list[ChangeEntry]) -> StoredDocument | None:
    """None also if the last change of it may or may not have taken effect."""
    last = next((each for each in reversed(changes) if each.policy), None)
    data = last and last.outcome == "done" and await kept_policy(store, last.policy or "")
    return StoredDocument("policy", Raw(data)) if data else None


def _enrolment(name: str, changes: list[ChangeEntry]) -> Enrolment | None:
    held, is_reused = None, False
    # A store that was given its first policy as its first change has nothing older.
    is_known = any(each.action == "policy.seed" for each in changes[:1])
    for change in changes:
        details, second = change.details, change.time // 1000
        if (half := _about(name, change)) is None:
            continue
        # `trust add` enrols only a name that is free, and is done either way.
        enrols = change.action == "agent.enroll" or (change.action == "trust.add" and is_known)
        if change.action == "agent.remove":
            held, is_reused, is_known = held and replace(held, removed_at=second), True, True
        elif change.outcome != "done":
            held, is_known = None, False
        elif enrols and (not held or held.removed_at):
            key, user = half.get("public_key", ""), half.get("nats_user", "")
            reused_at = change.time if is_reused else None
            held = Enrolment(name, key, details["labels"], user, second, reused_at=reused_at)
        elif held and change.action in ("agent.rotate", "agent.end_key"):
            held = replace(held, public_key=half["public_key"], nats_user=half["nats_user"])
        elif held and change.action == "agent.label":
            kept = {k: v for k, v in held.labels.items() if k not in details["remove"]}
            held = replace(held, labels=kept | details["labels"], relabelled_at=second)
    return held


def _about(name: str, change: ChangeEntry) -> dict[str, Any] | None:
    """What the change says of that agent's keys, if it writes its enrolment."""
    match change.action, change.details:
        case ("agent.enroll", {"agents": list(halves)}):
            return next((half for half in halves if half["name"] == name), None)
        case ("agent.rotate" | "agent.end_key", {"agent": dict(half)}) if half["name"] == name:
            return half
        case ("agent.label" | "agent.remove", {"agent": agent}) if agent == name:
            return {}
        case ("trust.add", {"entry": {"agent": agent}}) if agent == name:
            return {}
    return None


async def _holds(store: Store, changes: list[ChangeEntry]) -> _Mended:
    holds: dict[tuple[str, str | None], Hold] = {}
    for change in changes:
        details = change.details
        agent, provider = details.get("agent") or details.get("requester"), details.get("provider")
        is_block = change.action == "grant.revoke" and details.get("block")
        if agent and (is_block or change.action in ("agent.hold", "agent.remove")):
            holds[agent, provider] = Hold(agent, provider, details["reason"], change.time)
        elif agent and change.action == "agent.lift" and change.outcome == "done":
            holds.pop((agent, provider), None)
    agents, now = await readable_values(store, AGENTS, ">", Enrolment), now_millis()
    since = changes[0].time if changes else now
    older = [name for name, each in agents.items() if each.enrolled_at < since // 1000]
    holds = {(name, None): Hold(name, None, "its holds were lost", now) for name in older} | holds
    kept = (
        h
        for h in holds.values()
        if h.agent in agents and h.time >= (agents[h.agent].reused_at or 0)
    )
    unsure = "; agents that are older than those are suspended, until `capneg lift`"
    return Holds(tuple(kept)), _RECORDED + (unsure if older else "")
