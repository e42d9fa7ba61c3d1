"""How long the audit is kept, and how large each stream of decisions may grow.

Revoking and sweeping find a grant by its record, so a record must outlast its grant, a revocation
its record, and a document the records that name it. No change here may break that, even halfway.
"""

import asyncio
import logging
import time
from contextlib import aclosing
from typing import Final

from capneg_ops.audit.keys import AuditKeys, known_keys, seal_of
from capneg_ops.jetstream import update_stream
from capneg_ops.output import clock_time
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.documents import Match, Policy
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.signing import PublicKey, body_of
from capneg_workers import (
    AGE_MARGIN,
    CONFIG,
    CONFIRMATIONS,
    DOCUMENTS,
    MAX_STALE_SECONDS,
    REVOCATIONS,
    AuditCapacity,
    Ledger,
    Partitioning,
    Registry,
    Store,
    stream_of,
    usable_part,
)

_log = logging.getLogger("capneg")

FOREVER: Final = 0

_HOUR: Final = 3600
_DAY: Final = 86400
_SHORTEST_KEEP: Final = _HOUR
_HORIZON: Final = "audit-horizon"


class _Horizon(Stored, frozen=True):
    """Records from before this Unix second may have aged out under an earlier retention."""

    time: int


class _SealedHorizon(Stored, frozen=True):
    """A horizon, signed with the operator's seal in the same way as an export."""

    frame: str


def kept_for(room: AuditCapacity) -> int:
    """The retention in seconds, without the margin that the stream adds to it."""
    return room.max_age - AGE_MARGIN if room.max_age % _HOUR == AGE_MARGIN else room.max_age


def spell_keep(seconds: int) -> str:
    units = ((_DAY, "d"), (_HOUR, "h"), (1, "s"))
    size, unit = next(pair for pair in units if seconds % pair[0] == 0)
    return f"{seconds // size}{unit}" if seconds else "forever"


async def kept_since(store: Store, keys: AuditKeys) -> int:
    """The Unix second since which no record can have aged out.

    Whoever controls the store can shorten the stream's age limit, so it is believed only down to
    the shortest retention that capneg sets.
    """
    age = (await AuditCapacity.of(store)).max_age
    by_age = int(time.time()) - max(age, _SHORTEST_KEEP) if age else 0
    try:
        return max(by_age, await _horizon(store, keys))
    except InvalidInput as error:
        _log.warning("%s excuses no record: it %s", _HORIZON, error.problem)
        return by_age


async def _horizon(store: Store, keys: AuditKeys) -> int:
    sealed, _ = await store.load(CONFIG, _HORIZON, _SealedHorizon)
    if sealed is None:
        return 0
    frame = sealed.frame.encode()
    signer = next((s for s in keys.seals_at(0) if PublicKey(s).has_signed("export", frame)), None)
    horizon = decode_stored(body_of(frame), _Horizon, _HORIZON).time if signer else 0
    if signer not in keys.seals_at(horizon + _SHORTEST_KEEP):
        raise InvalidInput("lacks the operator's seal")
    if horizon > time.time() - _SHORTEST_KEEP:
        raise InvalidInput("is later than any retention allows")
    return horizon


def check_policy(policy: Policy, keep: int) -> None:
    """Raises InvalidInput if the policy allows a grant that would outlive its record."""
    if keep == FOREVER or keep >= LONGEST_LIFE:
        return
    capped = [rule for rule in policy.rules if rule.max_ttl and rule.max_ttl <= keep]
    if any(rule.match == Match() for rule in capped):
        return
    for rule in policy.rules:
        if (rule.allow is not None or rule.skill_tools) and rule not in capped:
            problem = (
                f"rule {rule.name!r} allows grants that outlive a record kept for "
                f"{spell_keep(keep)}; give it, or a rule with no match, a max_ttl of at most that"
            )
            raise InvalidInput(problem, code="retention_too_short")


async def set_retention(
    store: Store, operator: OperatorCredentials, keep: int | None, size: int | None, *, force: bool
) -> None:
    """`keep` is in seconds and `size` in bytes. None leaves it as it is."""
    room = await AuditCapacity.of(store)
    age = room.max_age if keep is None else keep and keep + AGE_MARGIN
    if keep and not 0 < room.max_age <= age:
        await _check_shorter(store, keep, force=force)
    streams = await Partitioning(store).streams()
    for each in [await AuditCapacity.of(store, name) for name in streams]:
        if size and not 0 < each.size <= size and each.used > 2 * usable_part(size) - size:
            problem = f"the audit's stream already holds {each.used:,} bytes, and drops none early"
            raise InvalidInput(problem, field="--size", code="retention_too_small")
    if age != room.max_age:
        seal = seal_of(operator)
        horizon = _Horizon(await kept_since(store, await known_keys(store, operator)))
        await store.put(CONFIG, _HORIZON, _SealedHorizon(seal.frame("export", horizon).decode()))
    await _apply(store, streams, age, size)
    await asyncio.sleep(MAX_STALE_SECONDS)


async def _check_shorter(store: Store, keep: int, *, force: bool) -> None:
    registry, ledger = Registry(store), Ledger(store)
    if keep < LONGEST_LIFE:
        if await registry.has_policy():
            check_policy((await registry.policy(fresh=True)).value, keep)
        # By then no worker grants by an earlier policy.
        await asyncio.sleep(MAX_STALE_SECONDS)
        async with aclosing(ledger.live_grants()) as grants:
            # A revoked one counts: where no revocation is seen, it is still honoured.
            async for _, record in grants:
                end = record.time // 1000 + min(record.lifetime, LONGEST_LIFE)
                if record.lifetime > keep and end > time.time():
                    problem = f"grant {record.id} lasts until {clock_time(end)}, past its record"
                    raise InvalidInput(problem, field="--keep", code="retention_too_short")
    count = 0
    for log in await ledger.history.logs():
        aged = await log.last_before(time.time() - keep - AGE_MARGIN)
        count += max(0, aged + 1 - (await log.extent()).start)
    if count and not force:
        problem = f"would drop {count:,} records for good; export them, and then give --force"
        raise InvalidInput(problem, field="--keep", code="would_drop_records")


async def _apply(store: Store, streams: list[str], age: int, size: int | None) -> None:
    """Revocations and documents must outlast the audit: extend them first, shorten them last."""
    # The size comes first, as it is what NATS may refuse.
    for name in streams if size else ():
        await update_stream(store, name, max_bytes=size)
    slack = min(_DAY, max(AGE_MARGIN, age // 90))
    others = {
        CONFIRMATIONS: age and max(age, LONGEST_LIFE + AGE_MARGIN),
        REVOCATIONS: age and age + slack,
        stream_of(DOCUMENTS): age and max(age, LONGEST_LIFE) + _DAY,
    }
    for name, wanted in others.items():
        before = (await AuditCapacity.of(store, name)).max_age
        await update_stream(store, name, max_age=wanted and before and max(wanted, before) * 10**9)
    for name, wanted in (dict.fromkeys(streams, age) | others).items():
        await update_stream(store, name, max_age=wanted * 10**9)
