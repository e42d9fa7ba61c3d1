"""Replace the credentials of a service or of root, which may have been stolen.

The old NATS users end first where they can, so that a thief cannot undo the rest. `rotation.json`
has the old keys until all is done, and the same command finishes one that was cut short.
"""

import asyncio
import contextlib
import json
import secrets
import time
from typing import Final, Literal, NamedTuple

from msgspec.structs import replace

from capneg._files import write_json
from capneg._nats import Bus
from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth
from capneg_ops.admin.account import (
    Account,
    forbid_rollups,
    replace_signing_keys,
    system_connection,
)
from capneg_ops.admin.broker_keys import list_keys, recording_rotation
from capneg_ops.admin.control import Control, controlling
from capneg_ops.admin.folder import Folder, FolderState
from capneg_ops.admin.operators import list_operators
from capneg_ops.admin.repair import repair
from capneg_ops.admin.users import end_users, ended_users
from capneg_ops.audit.change_checks import unrecorded_changes
from capneg_ops.audit.keys import keys_of, known_keys, replace_seal
from capneg_ops.jetstream import on_stream, readable_values
from capneg_schemas.credentials import BusAccess, OperatorCredentials, WorkerCredentials
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import Enrolment
from capneg_schemas.signing import PrivateKey
from capneg_workers import AGENTS, CALLS, DECISIONS, INBOX, MAX_STALE_SECONDS, open_store

Service = Literal["worker", "archiver", "controller", "operator"]

_SIGNERS: Final = ("operator", "controller")
_RESTART_SECONDS: Final = 120
_POLL_SECONDS: Final = 0.05


class _Unfinished(Stored, frozen=True):
    service: Service
    old: FolderState


class Rotated(NamedTuple):
    old: FolderState
    new: FolderState
    rewritten: list[str]
    """The agents whose credentials in the folder have changed."""
    stale_agents: list[str]
    """Those that need new credentials, and have none in the folder."""
    stale_operators: list[str]
    suspect: list[str]
    """How the store differed from what the recorded changes had left."""


async def rotate(folder: Folder, service: Service) -> Rotated:
    worker = read_credentials(folder.worker_credentials, WorkerCredentials)
    url, ca = worker.store.url, worker.store.ca
    new = old = folder.keys()
    if folder.rotation.exists():
        begun = decode_stored(folder.rotation.read_bytes(), _Unfinished, str(folder.rotation))
        # A new signer ends all users, so it also finishes a rotation that ends only some.
        takes_over = service in _SIGNERS and new.user_signer == begun.old.user_signer
        if begun.service != service and not takes_over:
            problem = f"`capneg rotate {begun.service}` was cut short; run it again first"
            raise InvalidInput(problem, source=str(folder.rotation))
        old = begun.old
    if new.salts.get(service) == old.salts.get(service):
        new = await _successor(new, service, new.root(url, ca))
        write_json(folder.rotation, _Unfinished(service, old))
    folder.rewrite(new, worker.redis_url.replace(old.redis_password, new.redis_password))

    old_root, root = old.root(url, ca), new.root(url, ca)
    has_new_signer = new.user_signer != old.user_signer
    if new.ports:
        await _up_has_restarted(folder, new.rotation_id)
    elif has_new_signer and not new.nats_account and not await _is_admitted(root.store):
        await replace_signing_keys(old.authority(url, ca), new.authority(url, ca))
    # Another operator's NATS learns of the new signing key only afterwards.
    access = root.store if await _is_admitted(root.store) else old_root.store
    async with controlling(replace(root, store=access)) as control:
        if not has_new_signer:
            await _end_service(control, old, new, service)
        suspect = await _replace_keys(control, service, old_root, new)
        history = await known_keys(control.store, control.credentials)
        write_json(folder.state, replace(new, history=history))
        is_for_all = has_new_signer or service == "worker"
        rewritten, stale = await _reissue(control, folder, new) if is_for_all else ([], [])
        operators = await list_operators(control.store) if has_new_signer else []
    folder.rotation.unlink()
    await asyncio.sleep(2 * MAX_STALE_SECONDS if service == "worker" else 0)
    return Rotated(old, new, rewritten, stale, [each.name for each in operators], suspect)


async def _successor(old: FolderState, service: Service, root: OperatorCredentials) -> FolderState:
    # Such a folder has made users that it kept no note of. Only a new signer ends those.
    has_forgotten_users = old.nats_signing_key is None
    if has_forgotten_users and service == "archiver":
        raise InvalidInput(
            "this folder is from an earlier release, whose archivers' users end only with all "
            "others; run `capneg rotate operator`, after which the agents need new credentials"
        )
    async with open_store(root.store, "capneg-operator") as store:
        logs = [(await on_stream(store, "INFO", log))["config"] for log in (DECISIONS, CALLS)]
    new = replace(
        old,
        salts=old.salts | {service: secrets.token_hex(16)},
        has_first_logs=any(log.get("deny_purge") for log in logs),
        history=old.history | keys_of(root),
    )
    if service == "worker":
        key, password = PrivateKey.generate().seed, secrets.token_hex(24)
        new = replace(new, signing_key=key, later_keys=(), redis_password=password)
    if service == "controller":
        new = replace(new, nats_operator_key=nats_auth.new_seed("operator"))
    if has_forgotten_users or service in _SIGNERS:
        signer = nats_auth.new_seed("account")
        return replace(new, nats_signing_key=signer, generation=old.generation + 1)
    return replace(new, ended_users=(*old.ended_users, *old.users_of(service)))


async def _up_has_restarted(folder: Folder, rotation_id: str) -> None:
    """It sees the new keys in the folder, and describes its stack again once that is ready."""
    deadline = time.monotonic() + _RESTART_SECONDS
    while True:
        with contextlib.suppress(FileNotFoundError):
            if json.loads(folder.running.read_bytes()).get("rotation_id") == rotation_id:
                return
        if time.monotonic() > deadline:
            raise Unavailable("`capneg up` has not restarted; start it, and run this again")
        await asyncio.sleep(_POLL_SECONDS)


async def _is_admitted(access: BusAccess) -> bool:
    bus = Bus()
    try:
        await bus.open(access, name="capneg-operator", inbox=INBOX)
    except InvalidInput as error:
        if error.code != "unauthenticated":
            raise
        return False
    await bus.shut()
    return True


async def _end_service(
    control: Control, old: FolderState, new: FolderState, service: Service
) -> None:
    """It needs no controller, as the folder has the controller's keys."""
    store, access = control.store, control.credentials.store
    if new.nats_account:
        await end_users(store, dict.fromkeys(old.users_of(service)))
        return
    authority = new.authority(access.url, access.ca)
    async with system_connection(authority) as system:
        await Account(store, system, authority).reconcile(old.users_of(service))


async def _replace_keys(
    control: Control, service: Service, old: OperatorCredentials, new: FolderState
) -> list[str]:
    store, root = control.store, control.credentials
    await forbid_rollups(store)
    history = new.history | keys_of(old)
    suspect = await repair(store, root, history)
    with contextlib.suppress(InvalidInput):  # What is still damaged is listed already.
        known = history | await known_keys(store, old) | await known_keys(store, root)
        suspect += await unrecorded_changes(store, known)
    await replace_seal(store, history, root)
    async with recording_rotation(control, service):
        await list_keys(store, root.broker.keys)
    return suspect


async def _reissue(
    control: Control, folder: Folder, state: FolderState
) -> tuple[list[str], list[str]]:
    """Only for files in the folder, since a thief may have written the enrolments."""
    enrolments = await readable_values(control.store, AGENTS, ">", Enrolment)
    users = {n: e.nats_user for n, e in enrolments.items() if e.nats_user and not e.removed_at}
    rewritten, ended = [], await ended_users(control.store)
    for path, agent in folder.agent_files(state):
        user = nats_auth.public_key(agent.bus.seed)
        if users.get(agent.name) == user and user not in ended:
            permissions = nats_auth.agent_permissions(agent.name)
            jwt = nats_auth.user_jwt(control.credentials, agent.name, user, permissions)
            write_json(path, replace(agent, bus=replace(agent.bus, jwt=jwt)))
            rewritten.append(agent.name)
    return rewritten, sorted(users.keys() - set(rewritten))
