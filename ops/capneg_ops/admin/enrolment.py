"""Enrol agents, and change their labels.

The command makes an agent's private key and NATS seed, and a change sees only their public halves.
So neither secret reaches the controller or the audit.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from capneg._files import write_json
from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth
from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control, Effect, controlling
from capneg_ops.admin.removal import USERS_NOT_ENDED, check_reusable, edit_enrolment, free_names
from capneg_schemas.credentials import (
    AgentCredentials,
    BrokerIdentity,
    BusAccess,
    OperatorCredentials,
)
from capneg_schemas.documents import Labels, agent_name, convert
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.records import BrokerKeys, Enrolment
from capneg_schemas.signing import PrivateKey, PublicKey
from capneg_workers import AGENTS, CONFIG, KEYS, Store

_AT_ONCE: Final = 100
"""So many JWTs fit in one NATS message, with room to spare."""


class PublicHalf(Struct, frozen=True):
    """Of an agent's credentials."""

    name: str
    public_key: str
    nats_user: str

    @classmethod
    def of(cls, credentials: AgentCredentials) -> "PublicHalf":
        user = nats_auth.public_key(credentials.bus.seed)
        return cls(credentials.name, credentials.public_key, user)

    def check(self) -> None:
        agent_name(self.name, "name")
        try:
            PublicKey(self.public_key)
        except ValueError:
            raise InvalidInput("is not an Ed25519 key", field="public_key") from None
        if not nats_auth.is_user(self.nats_user):
            raise InvalidInput("is not the public key of a NATS user", field="nats_user")


class Issued(Struct, frozen=True):
    """What credentials need beside their secrets. `jwts` has each agent's NATS user by name."""

    jwts: dict[str, str]
    url: str
    ca: str | None
    broker: BrokerIdentity

    def completing(self, draft: AgentCredentials) -> AgentCredentials:
        bus = BusAccess(self.url, self.jwts[draft.name], draft.bus.seed, self.ca)
        return replace(draft, bus=bus, broker=self.broker)


async def enrol(
    operator: OperatorCredentials,
    names: Sequence[str],
    folder: Path,
    labels: dict[str, str],
    public_key: str | None = None,
    *,
    force: bool = False,
) -> AsyncIterator[tuple[str, Path]]:
    """Yields each name with its credentials. If a name is taken, nobody is enrolled."""
    paths = {name: folder / f"{name}.creds" for name in names}
    async with controlling(operator) as control:
        for name, path in paths.items():
            removed = await _earlier_holder(control, name, public_key, force=force)
            if path.exists() and not (removed and _belongs_to(removed, path)):
                raise InvalidInput("exists already; move it away first", source=str(path))
        await asyncio.to_thread(folder.mkdir, mode=0o700, parents=True, exist_ok=True)
        for start in range(0, len(paths), _AT_ONCE):
            drafts = [draft_credentials(name, public_key) for name in [*paths][start:][:_AT_ONCE]]
            # In threads, so that the files share their waits for the disk.
            saving = (asyncio.to_thread(save_draft, each, folder) for each in drafts)
            pending = await asyncio.gather(*saving)
            try:
                issued = await enrol_agents(control, [*map(PublicHalf.of, drafts)], labels, force)
            except Error as error:
                raise after_failure(error, pending) from None
            done = {paths[d.name]: issued.completing(d) for d in drafts if d.name in issued.jwts}
            await asyncio.gather(*(asyncio.to_thread(write_json, *each) for each in done.items()))
            await asyncio.gather(*(asyncio.to_thread(path.unlink) for path in pending))
            for path, credentials in done.items():
                yield credentials.name, path
            if lost := [each.name for each in drafts if each.name not in issued.jwts]:
                raise _taken(lost[0])


@change("agent.enroll", "admin")
async def enrol_agents(
    control: Control, agents: list[PublicHalf], labels: dict[str, str], force: bool = False
) -> Issued:
    """The result lacks any agent whose name another enrolment has taken meanwhile."""
    if len(agents) > _AT_ONCE:
        raise InvalidInput(f"at most {_AT_ONCE} agents are enrolled at once", code="too_large")
    for each in agents:
        each.check()
    labels, now = convert(labels, Labels, "labels"), int(time.time())
    new = [Enrolment(each.name, each.public_key, labels, each.nats_user, now) for each in agents]
    stored = await _store_new(control, new, force=force)
    return await issue(
        control, {each.name: each.nats_user for each in agents if each.name in stored}
    )


async def ensure_enrolled(control: Control, name: str, labels: dict[str, str]) -> Enrolment:
    """Enrol an agent with no key, as its instances bring their own; or check that the enrolled
    one has these labels. It is a part of another change, and so not audited by itself."""
    if await control.registry.member(name, fresh=True) is None:
        await _store_new(control, [Enrolment(name, "", labels, "", int(time.time()))], force=False)
    held = await enrolled(control, name)
    if not labels.items() <= held.labels.items():
        problem = f"{name} is enrolled with other labels; `capneg label {name}` changes them"
        raise InvalidInput(problem, code="already_enrolled")
    return held


@change("agent.label", "admin")
async def label_agent(
    control: Control, agent: str, labels: dict[str, str], remove: list[str]
) -> tuple[dict[str, str], Effect]:
    """Returns all its labels. The write is also what has the workers check the live grants."""
    labels = convert(labels, Labels, "labels")
    if both := labels.keys() & set(remove):
        raise InvalidInput(f"{min(both)!r} is both set and removed", code="usage")
    await enrolled(control, agent)

    def relabelled(held: Enrolment) -> Enrolment:
        kept = {key: value for key, value in held.labels.items() if key not in remove}
        if (new := convert(kept | labels, Labels, "labels")) == held.labels:
            return held
        return replace(held, labels=new, relabelled_at=int(time.time()))

    before = await control.ledger.revocations.last_sequence()
    stored = await edit_enrolment(control, agent, relabelled)
    effect = await control._effect(before, waits_for_caches=True, bucket=AGENTS)
    revoked = [each for each in effect.revoked if each.cause in ("policy", "offer", "ancestor")]
    return stored.labels, effect._replace(revoked=revoked)


async def enrolled(control: Control, name: str) -> Enrolment:
    """Raises InvalidInput also for an agent that was removed."""
    if (held := await control.enrolment(agent_name(name, "name"))).removed_at is not None:
        raise InvalidInput(f"{name} was removed", code="not_found")
    return held


def draft_credentials(name: str, public_key: str | None) -> AgentCredentials:
    """New secrets, and nothing else. With `public_key`, the agent has a private key of its own."""
    seed = None
    if public_key is None:
        key = PrivateKey.generate()
        seed, public_key = key.seed, key.public.text
    bus = BusAccess("", "", nats_auth.new_seed("user"))
    return AgentCredentials(name, public_key, seed, bus, BrokerIdentity("", ()))


def save_draft(draft: AgentCredentials, folder: Path) -> Path:
    """Before the change, so that the store never has a key which nobody holds."""
    path = folder / f"{draft.name}.{PublicHalf.of(draft).nats_user[-8:]}.pending"
    write_json(path, draft)
    return path


def after_failure(error: Error, drafts: Collection[Path]) -> Error:
    """The error to raise. The drafts are kept only if the change may have been made."""
    if not isinstance(error, Unavailable) or error.code == USERS_NOT_ENDED:
        for path in drafts:
            path.unlink()
        return error
    hint = (
        f"if the change proves to be made, the keys are in {min(drafts).parent}/NAME.*.pending, "
        "which `capneg reissue NAME --file FILE` turns into credentials"
    )
    return Unavailable(f"{error}; {hint}", code=error.code)


async def issue(control: Control, users: dict[str, str]) -> Issued:
    """`users` has each agent's NATS user by name."""
    root = control.credentials
    jwts = {
        name: nats_auth.user_jwt(root, name, user, nats_auth.agent_permissions(name))
        for name, user in users.items()
    }
    broker = await broker_identity(control.store, root)
    return Issued(jwts, root.agent_url or root.store.url, root.store.ca, broker)


async def broker_identity(store: Store, operator: OperatorCredentials) -> BrokerIdentity:
    """With the current keys, which a copy of the operator's credentials may lack."""
    stored, _ = await store.load(CONFIG, KEYS, BrokerKeys)
    keys = tuple(entry.key for entry in stored.keys) if stored else operator.broker.keys
    return BrokerIdentity(operator.broker.issuer, keys)


async def _store_new(control: Control, new: list[Enrolment], *, force: bool) -> set[str]:
    """Returns the names that were stored."""
    holders = (_earlier_holder(control, each.name, each.public_key, force=force) for each in new)
    removed = {each.name: each for each in await asyncio.gather(*holders) if each}
    freed_at = await free_names(control, list(removed.values())) if removed else None

    async def store(enrolment: Enrolment) -> bool:
        name = enrolment.name
        reused_at = freed_at if name in removed else None
        enrolment = replace(enrolment, has_all_users=True, reused_at=reused_at)
        held, _ = await control.store.edit(
            AGENTS, name, Enrolment, lambda held: enrolment if held == removed.get(name) else None
        )
        return held == enrolment

    are_stored = await asyncio.gather(*map(store, new))
    return {each.name for each, is_stored in zip(new, are_stored, strict=True) if is_stored}


async def _earlier_holder(
    control: Control, name: str, public_key: str | None, *, force: bool
) -> Enrolment | None:
    """The removed agent that had the name, if any. Raises InvalidInput if the name is not free."""
    if held := await control.registry.enrolment(name):
        if held.removed_at is None:
            raise _taken(name)
        check_reusable(held, public_key, force=force)
    return held


def _belongs_to(removed: Enrolment, path: Path) -> bool:
    old = read_credentials(path, AgentCredentials)
    return PublicHalf.of(old).nats_user == removed.nats_user


def _taken(name: str) -> InvalidInput:
    return InvalidInput(f"{name} is enrolled already, and keeps its key", code="already_enrolled")
