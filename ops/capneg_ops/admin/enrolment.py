"""Enrol agents: make their keys and credentials, and register them."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from capneg._files import write_json
from capneg_ops.admin import nats_auth
from capneg_ops.admin.control import Control
from capneg_schemas.credentials import AgentCredentials, BrokerIdentity, OperatorCredentials
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import BrokerKeys, Enrolment
from capneg_schemas.signing import PrivateKey
from capneg_workers import CONFIG, KEYS, Registry, Store, open_store


async def enrol(
    operator: OperatorCredentials,
    names: Sequence[str],
    folder: Path,
    labels: dict[str, str],
    public_key: str | None = None,
) -> AsyncIterator[tuple[str, Path]]:
    """Yields each name with its credentials. If a name is taken, nobody is enrolled."""
    paths = {name: folder / f"{name}.creds" for name in names}
    async with open_store(operator.store, "capneg-operator") as store:
        registry, broker = Registry(store), await broker_identity(store, operator)
        for name, path in paths.items():
            if taken := await registry.enrolment(name):
                raise _taken(name, is_removed=taken.removed_at is not None)
            if path.exists():
                raise InvalidInput("exists already; move it away first", source=str(path))
        await asyncio.to_thread(folder.mkdir, mode=0o700, parents=True, exist_ok=True)
        for name, path in paths.items():
            credentials = new_credentials(operator, broker, name, public_key)
            user = nats_auth.public_key(credentials.bus.seed)
            enrolment = Enrolment(name, credentials.public_key, labels, user, int(time.time()))
            # On disk first, and kept if the store does not answer: it may have taken the name.
            pending = path.with_name(f"{name}.{user[-8:]}.pending")
            write_json(pending, credentials)
            try:
                enrolled = await registry.enrol(enrolment)
            except Unavailable as error:
                hint = f"if {name} proves to be enrolled, its credentials are {pending}"
                raise Unavailable(f"{error}; {hint}", code=error.code) from None
            if not enrolled:
                pending.unlink()
                raise _taken(name)
            pending.replace(path)
            yield name, path


async def ensure_enrolled(control: Control, name: str, labels: dict[str, str]) -> Enrolment:
    """Enrol an agent with no key, as its instances bring their own; or check that the enrolled
    one has these labels. It is a part of another change, and so not audited by itself."""
    await control.registry.enrol(Enrolment(name, "", labels, "", int(time.time())))
    held = await control.enrolment(name)
    if held.removed_at is not None:
        raise _taken(name, is_removed=True)
    if not labels.items() <= held.labels.items():
        problem = f"{name} is enrolled with other labels; `capneg label {name}` changes them"
        raise InvalidInput(problem, code="already_enrolled")
    return held


async def broker_identity(store: Store, operator: OperatorCredentials) -> BrokerIdentity:
    """With the current keys, which a copy of the operator's credentials may lack."""
    stored, _ = await store.load(CONFIG, KEYS, BrokerKeys)
    keys = tuple(entry.key for entry in stored.keys) if stored else operator.broker.keys
    return BrokerIdentity(operator.broker.issuer, keys)


def new_credentials(
    operator: OperatorCredentials, broker: BrokerIdentity, name: str, public_key: str | None
) -> AgentCredentials:
    seed = None
    if public_key is None:
        key = PrivateKey.generate()
        seed, public_key = key.seed, key.public.text
    permissions = nats_auth.agent_permissions(name)
    url, ca = operator.agent_url or operator.store.url, operator.store.ca
    bus = nats_auth.new_user(operator.account_key, name, permissions, url, ca, operator.account)
    return AgentCredentials(name, public_key, seed, bus, broker)


def _taken(name: str, *, is_removed: bool = False) -> InvalidInput:
    problem = f"{name} is enrolled already, and keeps its key"
    if is_removed:
        problem = f"{name} was removed, and its old credentials could still listen in on that name"
    return InvalidInput(problem, code="already_enrolled")
