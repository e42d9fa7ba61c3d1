"""Cut instances off, and bar the subjects that gateways hold them for.

A gateway makes an instance at each replica, and another whenever one is ended. So an order against
one of them is stored as a bar on its subject, which the controller reads at each admission.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable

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

Bearer = tuple[str, str, str | None]
"""A trust entry, a subject, and the provider whose gateway admits it."""


class Bar(Stored, frozen=True, kw_only=True):
    """A bearer's latest. It is kept, as a token may last for years. `time` is in milliseconds."""

    time: int
    reason: str


def bearer_of(instance: Instance) -> Bearer:
    return instance.trust, instance.subject, instance.only_provider


def as_ended(held: Instance | None) -> Instance | None:
    return held and replace(held, ended_at=held.ended_at or int(time.time()))


async def find_instance(store: Store, agent: str, id_: str | None) -> Instance | None:
    return (await store.load(INSTANCES, instance_key(agent, id_), Instance))[0] if id_ else None


async def find_bar(store: Store, bearer: Bearer) -> Bar | None:
    return (await store.load(ACCESS, _key(bearer), Bar))[0]


async def bar_subject(store: Store, instance: Instance, bar: Bar) -> tuple[list[str], bool]:
    """For one that a gateway holds. Returns what `cut_off` does."""
    bearer = bearer_of(instance)
    await store.edit(
        ACCESS, _key(bearer), Bar, lambda old: old if old and old.time > bar.time else bar
    )
    await store.sync(stream_of(ACCESS))
    return await cut_off(store, instance.agent, lambda each: bearer_of(each) == bearer, bar.reason)


async def cut_off(
    store: Store, agent: str, is_chosen: Callable[[Instance], bool], reason: str
) -> tuple[list[str], bool]:
    """Returns the ids of the grants that they held, and whether NATS has been told.

    Also for those that were ended before, by someone who may not have got to the end of this.
    """
    ledger = Ledger(store)
    ended: list[Instance] = []
    for each in filter(is_chosen, await read_instances(store, agent)):
        stored, _ = await store.edit(INSTANCES, instance_key(agent, each.id), Instance, as_ended)
        ended.append(stored or each)
    ids, revoked = {each.id for each in ended}, set[str]()

    async def revoke() -> None:
        held = [record async for _, record in ledger.live_grants(agent) if record.instance in ids]
        await ledger.revoke(held, "operator", reason)
        revoked.update(record.id for record in held)
        await Offers(store).drop_instances(agent, ids)

    is_told = True
    if ended:
        await store.sync(stream_of(INSTANCES))
        await revoke()
        users = {each.nats_user: each.expires_at for each in ended if each.expires_at > time.time()}
        is_told = not users or await end_users(store, users)
        # Until then, a worker's cache may still have given them grants.
        await asyncio.sleep(MAX_STALE_SECONDS)
        await revoke()
    probes = Probes(store, Registry(store))
    await probes.void_results_of(lambda each: each.agent == agent and is_chosen(each))
    return sorted(revoked), is_told


def _key(bearer: Bearer) -> str:
    return f"bar.{hashlib.sha256(encode(bearer)).hexdigest()}"
