"""The NATS users that have been cut off. The controller tells NATS of them."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Final

import nats.errors
from msgspec.structs import replace

from capneg_ops.admin import nats_auth
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_workers import ACCESS, INBOX, Store, StreamReader, stream_of

WAKE_SUBJECT: Final = f"{INBOX}.ended"
"""A controller that can sign the account answers here, and looks at the store at once."""
ENDED_SUBJECT: Final = f"$KV.{ACCESS}.ended"

_WAIT_SECONDS: Final = 5
_WAKE_SECONDS: Final = 1
_POLL_SECONDS: Final = 0.02


class EndedUser(Stored, frozen=True):
    """Times are Unix seconds. `expires_at` is that of its last JWT, and null for never."""

    at: int
    expires_at: int | None
    is_refused: bool = False
    """Whether NATS is known to refuse it."""


async def end_users(store: Store, users: Mapping[str, int | None], *, at: int = 0) -> bool:
    """End them at that Unix second, or now. Each is a public key, and when its JWT expires.

    Returns whether NATS now refuses them all. If not, a controller will see to it, unless NATS has
    an operator of its own. An end is never put off, and never undone.
    """
    if strays := [user for user in users if not nats_auth.is_user(user)]:
        raise InvalidInput(f"{strays[0]!r} is not a NATS user's public key")
    for user, expires_at in users.items():
        await note_end(store, user, EndedUser(at, expires_at))
    if at > time.time():
        return False
    waiting = list(users)
    with contextlib.suppress(OSError, nats.errors.Error):
        async with asyncio.timeout(_WAIT_SECONDS):
            if waiting:
                with contextlib.suppress(TimeoutError):
                    await store.bus.request(WAKE_SUBJECT, b"", _WAKE_SECONDS)
            while waiting := await _not_ended(store, waiting):  # noqa: ASYNC110 - in the store
                await asyncio.sleep(_POLL_SECONDS)
    return not await _not_ended(store, waiting)


async def is_ended(store: Store, user: str) -> bool:
    """Whether NATS is known to refuse it. A user whose JWT has expired is soon forgotten."""
    ended, _ = await store.load(ACCESS, f"ended.{user}", EndedUser)
    return bool(ended and ended.is_refused)


async def ended_users(store: Store) -> dict[str, EndedUser]:
    """One damaged entry must not keep the others from ending, so it is passed over."""
    found = {}
    async for entry in StreamReader(store, stream_of(ACCESS)).read(f"{ENDED_SUBJECT}.*"):
        user = entry.subject.rpartition(".")[2]
        with contextlib.suppress(InvalidInput):
            if nats_auth.is_user(user):
                found[user] = decode_stored(entry.data, EndedUser, user)
    return found


async def note_end(store: Store, user: str, ended: EndedUser) -> None:
    try:
        await store.edit(ACCESS, f"ended.{user}", EndedUser, partial(_merged, ended))
    except InvalidInput:
        # A worker can damage an entry, which must not save its own user.
        await store.put(ACCESS, f"ended.{user}", ended)


def _merged(new: EndedUser, held: EndedUser | None) -> EndedUser:
    if held is None:
        return new
    last = held.expires_at and new.expires_at and max(held.expires_at, new.expires_at)
    is_refused = any(each.is_refused and each.expires_at == last for each in (held, new))
    return replace(held, at=min(held.at, new.at), expires_at=last, is_refused=is_refused)


async def _not_ended(store: Store, users: Collection[str]) -> list[str]:
    return [user for user in users if not await is_ended(store, user)]
