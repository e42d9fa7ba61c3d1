"""Replace the broker's key, with no harm to the grants that the old one signed."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Final

from msgspec.structs import replace

from capneg._readers import read_credentials
from capneg_ops.admin.control import Control
from capneg_ops.admin.folder import Folder, FolderState
from capneg_ops.audit.changes import recording
from capneg_ops.audit.keys import KnownKey, extend_history, known_keys
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import BrokerKey, BrokerKeys
from capneg_schemas.signing import PrivateKey
from capneg_workers import CONFIG, KEYS, MAX_STALE_SECONDS, Store

_NOTICE_SECONDS: Final = 20
"""For guards to hear of a key before it signs."""


def listing(keys: Sequence[str], held: BrokerKeys | None) -> BrokerKeys:
    """A list of exactly these keys, oldest first. Those that `held` has keep their times."""
    times = {each.key: each.signs_from for each in held.keys} if held else {}
    soon = int(time.time()) + _NOTICE_SECONDS
    later = (BrokerKey(key, times.get(key, soon)) for key in keys[1:])
    return BrokerKeys((BrokerKey(keys[0], 0), *later))


async def list_keys(store: Store, keys: Sequence[str]) -> None:
    """Only these stay on the broker's list, whatever a thief or a backup has put there."""
    held = None
    with contextlib.suppress(InvalidInput):
        held, _ = await store.load(CONFIG, KEYS, BrokerKeys)
    await store.put(CONFIG, KEYS, listing(keys, held))


def recording_rotation(
    control: Control, service: str, **details: object
) -> AbstractAsyncContextManager[None]:
    """A rotation writes the folder, so it is no `change`, which a controller could carry out."""
    details = {"service": service, **details}
    return recording(control.store, control.credentials, control.operator, "key.rotate", details)


async def add_broker_key(control: Control, folder: Folder, delay: int) -> BrokerKey:
    """Guards hear of it with their next confirmation, and it signs after `delay` seconds."""
    state = folder.keys()
    state = replace(state, later_keys=(*state.later_keys, PrivateKey.generate().seed))
    async with recording_rotation(control, "broker", added=state.public_keys[-1].thumbprint):
        key = await _add(control, folder, state, delay)
    await asyncio.sleep(2 * MAX_STALE_SECONDS)
    return key


async def _add(control: Control, folder: Folder, state: FolderState, delay: int) -> BrokerKey:
    folder.rewrite(state)
    oldest, *later = (key.text for key in state.public_keys)
    await _add_to_history(control, folder, [KnownKey(key) for key in (oldest, *later)])

    def extended(held: BrokerKeys | None) -> BrokerKeys:
        keys = held.keys if held else (BrokerKey(oldest, 0),)
        return BrokerKeys((*keys, BrokerKey(later[-1], int(time.time()) + delay)))

    stored, _ = await control.store.edit(CONFIG, KEYS, BrokerKeys, extended)
    return (stored or extended(None)).keys[-1]


async def retire_broker_keys(control: Control, folder: Folder, *, force: bool) -> BrokerKey:
    """Retire every key but the newest, which is returned."""
    stored, _ = await control.store.load(CONFIG, KEYS, BrokerKeys)
    if stored is None:
        raise InvalidInput("the broker has only its first key: run `capneg rotate broker` first")
    state, newest = folder.keys(), stored.keys[-1]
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
    async with recording_rotation(control, "broker", kept=kid, force=force):
        await _add_to_history(control, folder, [KnownKey(key) for key in held])
        await control.store.put(CONFIG, KEYS, BrokerKeys((replace(newest, signs_from=0),)))
        now = int(time.time())
        await _add_to_history(
            control, folder, [KnownKey(key, now) for key in held if key != newest.key]
        )
        history = state.history | await known_keys(control.store, control.credentials)
        seed = held[newest.key].seed
        folder.rewrite(replace(state, signing_key=seed, later_keys=(), history=history))
    await asyncio.sleep(2 * MAX_STALE_SECONDS)
    return newest


async def _add_to_history(control: Control, folder: Folder, keys: list[KnownKey]) -> None:
    """Add keys to the sealed history, as the audit keeps their records after they retire."""
    operator = read_credentials(folder.operator_credentials, OperatorCredentials)
    await extend_history(control.store, operator, keys)
