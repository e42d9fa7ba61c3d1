"""Admit the instances of agents, renew them, and end them."""

import time

from msgspec.structs import replace

from capneg._client import check_reason
from capneg._clock import now_millis
from capneg_ops.admin import nats_auth
from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.admin.instance_ends import Bar, as_ended, bar_subject, cut_off, find_instance
from capneg_schemas.credentials import AgentCredentials, BrokerIdentity, BusAccess
from capneg_schemas.documents import agent_name
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.instances import (
    LONGEST_CREDENTIALS,
    Instance,
    checked_address,
    instance_id,
)
from capneg_schemas.records import BrokerKeys
from capneg_schemas.wire import SHARED_TOPICS
from capneg_workers import (
    CONFIG,
    INSTANCES,
    KEYS,
    instance_key,
)


async def admit_instance(
    control: Control,
    agent: str,
    public_key: str,
    nats_user: str,
    *,
    trust: str,
    issuer: str,
    subject: str,
    expires_at: int,
    only_provider: str | None = None,
    token_expires_at: int = 0,
) -> AgentCredentials:
    """The same key is the same instance, which is then renewed.

    The caller has checked the token, and that its bearer holds both keys. The credentials have no
    `private_key` and an empty `bus.seed`, which the instance fills in. Raises `Denied`, and
    `Unavailable` while the agent has all the instances that it may, or starts them too fast.
    """
    store, now = control.store, int(time.time())
    new = Instance(
        agent=agent_name(agent, "agent"),
        id=instance_id(public_key),
        public_key=public_key,
        nats_user=nats_user,
        trust=trust,
        issuer=issuer,
        subject=subject,
        expires_at=min(expires_at, now + LONGEST_CREDENTIALS),
        only_provider=only_provider and agent_name(only_provider, "only_provider"),
        joined_at=now,
        token_expires_at=token_expires_at,
    )
    if new.expires_at <= now:
        raise InvalidInput("is in the past", field="expires_at")
    if not await _is_enrolled(control, agent):
        raise _not_enrolled(agent)
    key = instance_key(agent, new.id)
    held, _ = await store.load(INSTANCES, key, Instance)
    if held is None or held.expires_at <= now:
        await control.census.make_room(_renewed(held, new) if held else new, is_new=held is None)
    await store.edit(INSTANCES, key, Instance, lambda old: _renewed(old, new) if old else new)
    # Either a removal finds this entry, or it is seen here.
    if not await _is_enrolled(control, agent):
        await store.edit(INSTANCES, key, Instance, as_ended)
        raise _not_enrolled(agent)
    return await _credentials(control, new)


async def end_instances(control: Control, agent: str, *, trust: str | None = None) -> bool:
    """All of the agent's, or those that one entry admitted, with their grants and NATS users.

    For after the agent or the entry is removed. Returns whether NATS has been told.
    """

    def is_chosen(instance: Instance) -> bool:
        return trust in (None, instance.trust)

    reason = "its holder was cut off"
    return (await cut_off(control.store, agent, is_chosen, reason, can_renew=False))[1]


@change("instance.end", "responder")
async def end_instance(control: Control, address: str, reason: str) -> tuple[list[str], bool]:
    """Returns the ids of the grants that it held, and whether NATS has been told."""
    (agent, id_), reason = checked_address(address, "instance"), check_reason(reason)
    if id_ is None:
        problem = "must be AGENT~ID, as `capneg instances list` shows it"
        raise InvalidInput(problem, field="instance")
    if (instance := await find_instance(control.store, agent, id_)) is None:
        raise InvalidInput(f"no instance of the last day is {address}", code="not_found")
    if instance.only_provider:
        return await bar_subject(control.store, instance, Bar(time=now_millis(), reason=reason))
    return await cut_off(control.store, agent, lambda each: each.id == id_, reason)


def instance_permissions(instance: Instance) -> nats_auth.Permissions:
    """As a holder it goes by its own address, and as a replica by its agent's name. The last token
    of a call's subject tells the two apart, so it reaches nothing of another holder's."""
    own, agent, provider = instance.address, instance.agent, instance.only_provider or "*"
    publishes = [f"from.{own}.>", f"call.{provider}.{own}.>"]
    hears = [f"to.{own}.>", f"call.{own}.{provider}.>", "all.>"]
    if not instance.only_provider:
        publishes += [f"call.*.{agent}.{tail}" for tail in ("welcome.*", "*.caller")]
        hears += [f"call.{agent}.*.{tail}" for tail in ("hello", "*.replica")]
        hears += [f"to.{agent}.{topic}" for topic in SHARED_TOPICS]
    return {
        "pub": {"allow": [f"capneg.*.{subject}" for subject in publishes]},
        "sub": {"allow": [f"capneg.*.{subject}" for subject in hears]},
    }


async def _is_enrolled(control: Control, agent: str) -> bool:
    enrolment = await control.registry.enrolment(agent)
    return enrolment is not None and enrolment.removed_at is None


def _not_enrolled(agent: str) -> Denied:
    return Denied(f"{agent} is not enrolled, or was removed", code="not_enrolled")


def _renewed(held: Instance, new: Instance) -> Instance:
    """Its earlier JWT still works, so the later end stands."""
    if held.ended_at is not None:
        raise Denied(f"{held.address} was cut off", code="instance_ended")
    for field in ("public_key", "nats_user", "trust", "issuer", "subject", "only_provider"):
        if getattr(held, field) != getattr(new, field):
            problem = f"a renewal cannot change the `{field}` of {held.address}: use a new key"
            raise Denied(problem, code="instance_changed")
    return replace(
        held,
        expires_at=max(held.expires_at, new.expires_at),
        token_expires_at=max(held.token_expires_at, new.token_expires_at),
    )


async def _credentials(control: Control, instance: Instance) -> AgentCredentials:
    root = control.credentials
    stored, _ = await control.store.load(CONFIG, KEYS, BrokerKeys)
    keys = tuple(entry.key for entry in stored.keys) if stored else root.broker.keys
    permissions = instance_permissions(instance)
    jwt = nats_auth.user_jwt(
        root, instance.address, instance.nats_user, permissions, instance.expires_at
    )
    return AgentCredentials(
        instance.agent,
        instance.public_key,
        None,
        BusAccess(root.agent_url or root.store.url, jwt, "", root.store.ca),
        BrokerIdentity(root.broker.issuer, keys),
        instance=instance.id,
        expires_at=instance.expires_at,
    )
