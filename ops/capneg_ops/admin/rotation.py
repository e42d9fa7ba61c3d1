"""Replace the broker's key or an agent's, with no harm to the grants that the old one signed."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from capneg._files import write_json
from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth
from capneg_ops.admin.control import Control
from capneg_ops.admin.enrolment import broker_identity, new_credentials
from capneg_ops.admin.folder import Folder, FolderState
from capneg_ops.audit.keys import KnownKey, extend_history
from capneg_schemas.credentials import (
    AgentCredentials,
    BrokerIdentity,
    OperatorCredentials,
    WorkerCredentials,
)
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import BrokerKey, BrokerKeys, Enrolment
from capneg_schemas.signing import PrivateKey
from capneg_workers import AGENTS, CONFIG, KEYS, MAX_STALE_SECONDS, Probes

_EARLIER_KEYS_KEPT: Final = 4


async def rotate_agent(
    control: Control,
    operator: OperatorCredentials,
    name: str,
    path: Path,
    grace: int,
    public_key: str | None,
) -> None:
    """Its earlier keys go on working for `grace` seconds at most."""
    if (await control.enrolment(name)).removed_at is not None:
        raise InvalidInput(f"{name} was removed, which is for good", code="not_found")
    credentials = new_credentials(
        operator, await broker_identity(control.store, operator), name, public_key
    )
    credentials = replace(credentials, earlier_keys=_keys_in(path, credentials))
    now = int(time.time())

    def rotated(held: Enrolment | None) -> Enrolment | None:
        if held is None:
            return None
        ends = held.earlier_keys | {held.public_key: now + grace}
        earlier = {key: min(end, now + grace) for key, end in ends.items() if end > now}
        user = nats_auth.public_key(credentials.bus.seed)
        return replace(
            held, public_key=credentials.public_key, earlier_keys=earlier, nats_user=user
        )

    # On disk first, so that the store never has a key which nobody holds.
    pending = path.with_name(f"{name}.rotated.pending")
    await asyncio.to_thread(path.parent.mkdir, mode=0o700, parents=True, exist_ok=True)
    write_json(pending, credentials)
    await control.store.edit(AGENTS, name, Enrolment, rotated)
    pending.replace(path)
    await Probes(control.store, control.registry).note_rotation(name)
    await asyncio.sleep(MAX_STALE_SECONDS)


async def reissue_agent(
    control: Control, operator: OperatorCredentials, name: str, path: Path
) -> None:
    """Give its credentials today's NATS permissions. Nothing in the store changes."""
    enrolment, old = await control.enrolment(name), read_credentials(path, AgentCredentials)
    if enrolment.removed_at is not None:
        raise InvalidInput(f"{name} was removed, which is for good", code="not_found")
    # By the NATS user's secret, as anyone could write a file with the agent's name and public key.
    if old.name != name or nats_auth.public_key(old.bus.seed) != enrolment.nats_user:
        raise InvalidInput(f"is not {name}'s current credentials", source=str(path))
    permissions, (url, ca) = nats_auth.agent_permissions(name), (old.bus.url, old.bus.ca)
    bus = nats_auth.new_user(
        operator.account_key, name, permissions, url, ca, operator.account, old.bus.seed
    )
    write_json(path, replace(old, bus=bus))


def _keys_in(path: Path, successor: AgentCredentials) -> tuple[str, ...]:
    """The private keys of the credentials being replaced. Live grants are bound to them."""
    with contextlib.suppress(InvalidInput):
        old = read_credentials(path, AgentCredentials)
        if (old.name, old.broker.issuer) == (successor.name, successor.broker.issuer):
            return tuple(filter(None, (old.private_key, *old.earlier_keys)))[:_EARLIER_KEYS_KEPT]
    return ()


async def add_broker_key(control: Control, folder: Folder, delay: int) -> BrokerKey:
    """Guards hear of it with their next confirmation, and it signs after `delay` seconds."""
    state = _state(folder)
    state = replace(state, later_keys=(*state.later_keys, PrivateKey.generate().seed))
    _write_keys(folder, state)
    oldest, *later = (key.text for key in state.public_keys)
    await _add_to_history(control, folder, [KnownKey(key) for key in (oldest, *later)])

    def extended(held: BrokerKeys | None) -> BrokerKeys:
        keys = held.keys if held else (BrokerKey(oldest, 0),)
        return BrokerKeys((*keys, BrokerKey(later[-1], int(time.time()) + delay)))

    stored, _ = await control.store.edit(CONFIG, KEYS, BrokerKeys, extended)
    await asyncio.sleep(2 * MAX_STALE_SECONDS)
    return (stored or extended(None)).keys[-1]


async def retire_broker_keys(control: Control, folder: Folder, *, force: bool) -> BrokerKey:
    """Retire every key but the newest, which is returned."""
    stored, _ = await control.store.load(CONFIG, KEYS, BrokerKeys)
    if stored is None:
        raise InvalidInput("the broker has only its first key: run `capneg rotate broker` first")
    state, newest = _state(folder), stored.keys[-1]
    held = {key.public.text: key for key in map(PrivateKey, (state.signing_key, *state.later_keys))}
    if newest.key not in held:
        raise InvalidInput("lacks the broker's newest key", source=str(folder.state))
    kid = held[newest.key].public.thumbprint
    revoked = await control.ledger.revoked()
    older = (r async for _, r in control.ledger.live_grants() if r.kid != kid)
    ends = [record.expires_at or 0 async for record in older if record.id not in revoked]
    if not force and (wait := max(newest.signs_from, *ends, 0) - int(time.time())) > 0:
        problem = (
            f"an older key is in use for {wait} s more; wait, or break its grants with --force"
        )
        raise InvalidInput(problem, code="key_in_use")
    await _add_to_history(control, folder, [KnownKey(key) for key in held])
    await control.store.put(CONFIG, KEYS, BrokerKeys((replace(newest, signs_from=0),)))
    now = int(time.time())
    await _add_to_history(
        control, folder, [KnownKey(key, now) for key in held if key != newest.key]
    )
    _write_keys(folder, replace(state, signing_key=held[newest.key].seed, later_keys=()))
    await asyncio.sleep(2 * MAX_STALE_SECONDS)
    return newest


async def _add_to_history(control: Control, folder: Folder, keys: list[KnownKey]) -> None:
    """Add keys to the sealed history, as the audit keeps their records after they retire."""
    operator = read_credentials(folder.operator_credentials, OperatorCredentials)
    await extend_history(control.store, operator, keys)


def _state(folder: Folder) -> FolderState:
    if state := folder.read_state():
        return state
    raise InvalidInput("is missing, and only it has the broker's keys", source=str(folder.state))


def _write_keys(folder: Folder, state: FolderState) -> None:
    worker = read_credentials(folder.worker_credentials, WorkerCredentials)
    folder.write(state, worker.bus.url, worker.redis_url, worker.bus.ca)
    broker = BrokerIdentity(state.issuer, tuple(key.text for key in state.public_keys))
    for path in folder.agents.glob("*.creds"):
        with contextlib.suppress(InvalidInput):
            credentials = read_credentials(path, AgentCredentials)
            if credentials.broker.issuer == state.issuer:
                write_json(path, replace(credentials, broker=broker))
