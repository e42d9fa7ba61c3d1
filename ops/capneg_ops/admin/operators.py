"""Add named operators, change their roles, replace their credentials and remove them."""

import asyncio
import time
from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.admin.enrolment import broker_identity
from capneg_ops.admin.operator_credentials import new_operator, record_of
from capneg_ops.admin.orders import operator_key
from capneg_ops.admin.users import end_users
from capneg_ops.audit.changes import recording
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.documents import AgentName
from capneg_schemas.encoding import decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.operators import ROOT, OperatorRecord, Role
from capneg_workers import ACCESS, MAX_STALE_SECONDS, Store, StreamReader, stream_of

MOST_OPERATORS: Final = 1000
_OWN_GRACE_SECONDS: Final = 10
"""An operator that ends its own NATS user must still hear the answer."""


async def list_operators(store: Store) -> list[OperatorRecord]:
    entries = StreamReader(store, stream_of(ACCESS)).read(f"$KV.{ACCESS}.{operator_key('*')}")
    latest = {entry.subject: entry.data async for entry in entries}
    found = (decode_stored(latest[key], OperatorRecord, key) for key in sorted(latest))
    return [record for record in found if record.removed_at is None]


@change("operator.add", "admin")
async def add_operator(control: Control, name: AgentName, role: Role) -> OperatorCredentials:
    _check_is_not_root(name)
    if len(await list_operators(control.store)) >= MOST_OPERATORS:
        raise InvalidInput(f"there are {MOST_OPERATORS:,} operators already", code="too_large")
    credentials = await _new_credentials(control, name)

    def added(held: OperatorRecord | None) -> OperatorRecord:
        if held and held.removed_at is None:
            problem = f"{name} is an operator already; `capneg operator rotate` gives it new keys"
            raise InvalidInput(problem, code="already_enrolled")
        return record_of(credentials, role)

    await control.store.edit(ACCESS, operator_key(name), OperatorRecord, added)
    return credentials


@change("operator.role", "admin")
async def set_role(control: Control, name: AgentName, role: Role) -> None:
    await _edit(control, name, lambda held: replace(held, role=role))
    await asyncio.sleep(MAX_STALE_SECONDS)


@change("operator.rotate", "admin")
async def rotate_operator(control: Control, name: AgentName) -> OperatorCredentials:
    credentials = await _new_credentials(control, name)
    await _end(control, await _edit(control, name, lambda held: record_of(credentials, held.role)))
    return credentials


@change("operator.remove", "admin")
async def remove_operator(control: Control, name: AgentName) -> None:
    now = int(time.time())
    await _end(control, await _edit(control, name, lambda held: replace(held, removed_at=now)))


async def adopt_operator(control: Control, record: OperatorRecord) -> None:
    """Store one that `capneg setup` made, unless what is stored under its name is newer."""
    held, _ = await control.store.load(ACCESS, operator_key(record.name), OperatorRecord)
    if held is None or (held.key != record.key and held.issued_at <= record.issued_at):
        action = "operator.rotate" if held and held.removed_at is None else "operator.add"
        author = replace(ROOT, through="controller")
        details = {"name": record.name, "role": record.role}
        async with recording(control.store, control.credentials, author, action, details):
            await control.store.put(ACCESS, operator_key(record.name), record)
            if held:
                await end_users(control.store, {held.nats_user: None})


async def _new_credentials(control: Control, name: str) -> OperatorCredentials:
    root = control.credentials
    current = replace(root, broker=await broker_identity(control.store, root))
    return new_operator(current, name, root.agent_url or root.store.url)


async def _edit(
    control: Control, name: str, edit: Callable[[OperatorRecord], OperatorRecord]
) -> OperatorRecord:
    """Returns the record as it was before."""
    _check_is_not_root(name)
    seen = []

    def edited(held: OperatorRecord | None) -> OperatorRecord:
        if held is None or held.removed_at is not None:
            raise InvalidInput(f"no operator is named {name}", code="not_found")
        seen.append(held)
        return edit(held)

    await control.store.edit(ACCESS, operator_key(name), OperatorRecord, edited)
    return seen[-1]


async def _end(control: Control, old: OperatorRecord) -> None:
    at = int(time.time()) + _OWN_GRACE_SECONDS if old.name == control.operator.name else 0
    ending = end_users(control.store, {old.nats_user: None}, at=at)
    # By then no controller relays for it, whether or not NATS has been told.
    await asyncio.gather(ending, asyncio.sleep(MAX_STALE_SECONDS))


def _check_is_not_root(name: str) -> None:
    if name == ROOT.name:
        raise InvalidInput("root is the holder of the folder's operator.creds", field="NAME")
