"""Give agents their identities."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from capneg_ops import nats_auth
from capneg_ops.files import write_json
from capneg_schemas.credentials import AgentCredentials, OperatorCredentials
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import Enrolment
from capneg_schemas.signing import PrivateKey
from capneg_workers.registry import Registry
from capneg_workers.store import open_store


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
        registry = Registry(store)
        for name, path in paths.items():
            if await registry.member(name):
                raise _taken(name)
            if path.exists():
                raise InvalidInput("exists already; move it away first", source=str(path))
        await asyncio.to_thread(folder.mkdir, mode=0o700, parents=True, exist_ok=True)
        for name, path in paths.items():
            credentials = _credentials(operator, name, public_key)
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


def _credentials(
    operator: OperatorCredentials, name: str, public_key: str | None
) -> AgentCredentials:
    seed = None
    if public_key is None:
        key = PrivateKey.generate()
        seed, public_key = key.seed, key.public.text
    permissions = nats_auth.agent_permissions(name)
    url, ca = operator.store.url, operator.store.ca
    bus = nats_auth.new_user(operator.account_key, name, permissions, url, ca)
    return AgentCredentials(name, public_key, seed, bus, operator.broker)


def _taken(name: str) -> InvalidInput:
    return InvalidInput(f"{name} is enrolled already, and keeps its key", code="already_enrolled")
