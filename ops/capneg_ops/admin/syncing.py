"""Tell whether a NATS puts a revocation on disk before it is acknowledged."""

import contextlib
from typing import Final, Literal

import msgspec

from capneg._nats import Bus
from capneg_ops.admin.folder import FolderState
from capneg_ops.jetstream import Json
from capneg_schemas.credentials import BusAccess
from capneg_schemas.errors import Error
from capneg_workers import INBOX, Store

Syncing = Literal["up", "always", "no", "unknown"]

MEANINGS: Final[dict[Syncing, str]] = {
    "up": "`capneg up` syncs each revocation and operator's change to disk before the reply",
    "always": "NATS syncs each write to disk before the reply",
    "no": (
        "NATS does not sync before the reply, so a power cut can take back a revocation: "
        "set `sync_interval: always` in each server's jetstream block (NATS 2.10 or later)"
    ),
    "unknown": (
        "cannot tell whether NATS syncs before the reply, as only its system account may ask: "
        "check that each server's jetstream block has `sync_interval: always`"
    ),
}

_SETTINGS: Final = "$SYS.REQ.SERVER.PING.VARZ"
_FIRST_REPLY_SECONDS: Final = 2
_NEXT_REPLY_SECONDS: Final = 0.3


async def syncing_of(store: Store, access: BusAccess, state: FolderState | None) -> Syncing:
    """`state` has the system account's key, unless the NATS has another operator."""
    if store.is_synced_by_up:
        return "up"
    version = store.bus.connected_server_version
    if (version.major, version.minor) < (2, 10):
        return "no"
    if state is None or state.nats_account:
        return "unknown"
    settings = await _jetstream_settings(state, access)
    if not settings:
        return "unknown"
    return "always" if all(each.get("sync_always") for each in settings) else "no"


async def _jetstream_settings(state: FolderState, access: BusAccess) -> list[Json]:
    """Of each server that answers."""
    allowed = {"pub": {"allow": [_SETTINGS]}, "sub": {"allow": [f"{INBOX}.>"]}}
    user = state.system_user("capneg-status", allowed, access.url, access.ca)
    bus, servers = Bus(), list[Json]()
    try:
        with contextlib.suppress(Error, TimeoutError):
            await bus.open(user, name="capneg-status", inbox=INBOX)
            inbox = await bus.subscribe(bus.new_inbox())
            await bus.publish(_SETTINGS, b"", inbox.subject)
            while True:
                reply = await inbox.next_msg(
                    _NEXT_REPLY_SECONDS if servers else _FIRST_REPLY_SECONDS
                )
                servers.append(msgspec.json.decode(reply.data or b"{}").get("data", {}))
    finally:
        await bus.shut()
    return [found for each in servers if (found := each.get("jetstream", {}).get("config"))]
