"""The NATS users that have been cut off. The controller tells NATS of them."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Final

import nats.errors

from capneg_ops.admin import nats_auth
from capneg_ops.jetstream import readable_values
from capneg_schemas.encoding import Stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Enrolment
from capneg_workers import ACCESS, AGENTS, INBOX, Store

WAKE_SUBJECT: Final = f"{INBOX}.ended"
"""A controller that can sign the account answers here, and looks at the store at once."""
ENDED_SUBJECT: Final = f"$KV.{ACCESS}.ended"

_BYTES_OF_A_USER: Final = 100
"""In the account's JWT it takes 94. The rest is kept for the services that a rotation ends."""
_NEARLY_FULL: Final = 0.8
_WAIT_SECONDS: Final = 5
_WAKE_SECONDS: Final = 1
_POLL_SECONDS: Final = 0.02


class EndedUser(Stored, frozen=True):
    """Times are Unix seconds. `expires_at` is that of its last JWT, and null for never."""

    at: int
    expires_at: int | None
    is_refused: bool = False
    """Whether NATS is known to refuse it."""
    generation: int | None = None
    """That of the signing key when NATS was told. Under a later one, it need not be listed."""

    def is_listed(self, generation: int) -> bool:
        return self.at <= time.time() and (self.generation or generation) >= generation


def most_ended(max_payload: int) -> int:
    """The account goes to NATS in one message."""
    return max_payload // _BYTES_OF_A_USER


def crowding(count: int, most: int) -> str | None:
    """A warning, once the account's list of ended users is nearly full."""
    if count < _NEARLY_FULL * most:
        return None
    state = "is full, so further users are not ended" if count > most else "is nearly full"
    return (
        f"NATS's list of at most {most:,} ended users {state}; "
        "raise its max_payload, or empty the list with `capneg rotate operator`"
    )


async def crowding_in(store: Store, generation: int | None) -> str | None:
    """Without `generation`, it goes by the latest that an entry names."""
    ended, now = (await ended_users(store)).values(), time.time()
    current = generation or max((each.generation or 0 for each in ended), default=0)
    count = sum(each.is_listed(current) and (each.expires_at or now) >= now for each in ended)
    return crowding(count, most_ended(store.bus.max_payload))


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


async def ended_users(store: Store, after: int = 0) -> dict[str, EndedUser]:
    """With `after`, only those whose entries were written after that sequence."""
    stored = await readable_values(store, ACCESS, "ended.*", EndedUser, after)
    found = {key.removeprefix("ended."): ended for key, ended in stored.items()}
    return {user: ended for user, ended in found.items() if nats_auth.is_user(user)}


async def note_missed_ends(store: Store, services: Iterable[str] = ()) -> None:
    """For the users that an earlier release, or a command that was cut short, left admitted."""
    due = dict.fromkeys(services, 0)
    for agent in (await readable_values(store, AGENTS, ">", Enrolment)).values():
        due |= agent.earlier_users
        if agent.removed_at:
            due |= dict.fromkeys((agent.nats_user, *agent.earlier_users), 0)
    noted = await ended_users(store) if due else {}
    for user, at in due.items():
        if nats_auth.is_user(user) and (user not in noted or noted[user].at > at):
            await note_end(store, user, EndedUser(at, None))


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
    return EndedUser(min(held.at, new.at), last, is_refused, new.generation)


async def _not_ended(store: Store, users: Collection[str]) -> list[str]:
    return [user for user in users if not await is_ended(store, user)]
