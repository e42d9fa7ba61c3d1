"""Cut instances off, and bar the subjects that gateways hold them for.

A gateway makes an instance at each replica, and another whenever one is ended. So an order against
one of them is stored as a bar on its subject, which the controller reads at each admission.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from capneg_ops.admin.users import end_users
from capneg_schemas.encoding import Stored, encode
from capneg_schemas.instances import Instance
from capneg_workers import (
    ACCESS,
    INSTANCES,
    MAX_STALE_SECONDS,
    Ledger,
    Offers,
    Probes,
    Registry,
    Store,
    instance_key,
    read_instances,
    stream_of,
)

_WRITES_AT_ONCE: Final = 32

Bearer = tuple[str, str, str | None]
"""An issuer, a subject, and the provider whose gateway admits it, by whichever trust entry."""


class Bar(Stored, frozen=True, kw_only=True):
    """A bearer's latest. It is kept, as a token may last for years. `time` is in milliseconds."""

    time: int
    reason: str
    token_expires_at: int = 0
    """The latest `exp` of the tokens that were in use, to tell those that have no `iat`."""


def bearer_of(instance: Instance) -> Bearer:
    return instance.issuer, instance.subject, instance.only_provider


def as_ended(held: Instance | None) -> Instance | None:
    return held and replace(held, ended_at=held.ended_at or int(time.time()))


async def find_instance(store: Store, agent: str, id_: str | None) -> Instance | None:
    return (await store.load(INSTANCES, instance_key(agent, id_), Instance))[0] if id_ else None


async def find_bar(store: Store, bearer: Bearer) -> Bar | None:
    return (await store.load(ACCESS, _key(bearer), Bar))[0]


async def bar_subject(store: Store, instance: Instance, bar: Bar) -> tuple[list[str], bool]:
    """For one that a gateway holds. Returns what `cut_off` does."""
    bearer = bearer_of(instance)

    def is_chosen(each: Instance) -> bool:
        return bearer_of(each) == bearer

    siblings = filter(is_chosen, await read_instances(store, instance.agent, live=True))
    in_use = max(each.token_expires_at for each in (instance, *siblings))

    def latest(old: Bar | None) -> Bar:
        kept = old if old and old.time > bar.time else bar
        return replace(kept, token_expires_at=max(in_use, old.token_expires_at if old else 0))

    await store.edit(ACCESS, _key(bearer), Bar, latest)
    await store.sync(stream_of(ACCESS))
    revoked, is_told = await cut_off(store, instance.agent, is_chosen, bar.reason)
    # Another entry may have admitted the subject as another agent.
    for agent in {each.agent for each in await read_instances(store, live=True) if is_chosen(each)}:
        more, is_also_told = await cut_off(store, agent, is_chosen, bar.reason)
        revoked, is_told = revoked + more, is_told and is_also_told
    return revoked, is_told


async def cut_off(
    store: Store,
    agent: str,
    is_chosen: Callable[[Instance], bool],
    reason: str,
    *,
    can_renew: bool = True,
) -> tuple[list[str], bool]:
    """Returns the ids of the grants that they held, and whether NATS has been told.

    Also for those that were ended before, by someone who may not have got to the end of this.
    Those that have lapsed are marked only if they `can_renew`.
    """
    ledger, ids, revoked = Ledger(store), set[str](), set[str]()

    async def mark(each: Instance) -> Instance:
        stored, _ = await store.edit(INSTANCES, instance_key(agent, each.id), Instance, as_ended)
        return stored or each

    async def revoke() -> None:
        held = [record async for _, record in ledger.live_grants(agent) if record.instance in ids]
        await ledger.revoke(held, "operator", reason)
        revoked.update(record.id for record in held)
        await Offers(store).drop_instances(agent, ids)

    is_told = True
    # The live ones first, as a day's history can take long even to read.
    for live in (True, False):
        found = await read_instances(store, agent, live=live)
        if not (chosen := [each for each in found if is_chosen(each) and each.id not in ids]):
            continue
        ids.update(each.id for each in chosen)
        due = [each for each in chosen if can_renew or each.expires_at > time.time()]
        ended: list[Instance] = []
        for start in range(0, len(due), _WRITES_AT_ONCE):
            ended += await asyncio.gather(*map(mark, due[start : start + _WRITES_AT_ONCE]))
        await store.sync(stream_of(INSTANCES))
        await revoke()
        users = {each.nats_user: each.expires_at for each in ended if each.expires_at > time.time()}
        is_told &= not users or await end_users(store, users)
    if ids:
        # Until then, a worker's cache may still have given them grants.
        await asyncio.sleep(MAX_STALE_SECONDS)
        await revoke()
    probes = Probes(store, Registry(store))
    await probes.void_results_of(lambda each: each.agent == agent and is_chosen(each))
    return sorted(revoked), is_told


def _key(bearer: Bearer) -> str:
    return f"bar.{hashlib.sha256(encode(bearer)).hexdigest()}"
