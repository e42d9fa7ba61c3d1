"""Keep the account's JWT in NATS up to date: its signing keys, and the users that it revokes.

A push replaces the whole JWT. So a revocation is taken from the store or from any server, and
given to all of them: neither a restored store nor a server that was away brings a user back. Each
is dated when the user's JWT expires, which covers all its JWTs and says when it can be dropped.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, Final, NamedTuple

import nats.errors
from msgspec.structs import replace

from capneg._nats import Bus
from capneg_ops.admin import nats_auth
from capneg_ops.admin.users import (
    ENDED_SUBJECT,
    EndedUser,
    crowding,
    ended_users,
    most_ended,
    note_end,
)
from capneg_ops.jetstream import update_stream
from capneg_schemas.credentials import AccountAuthority
from capneg_schemas.encoding import Stored, encode
from capneg_schemas.errors import Error, Unavailable
from capneg_workers import ACCESS, INBOX, Store, StreamReader, stream_of

_NEVER: Final = 2**33
_CLOCK_MARGIN: Final = 600
_REPLY_SECONDS: Final = 1
_TURN: Final = "account-turn"
_TURN_SECONDS: Final = 4
"""Longer than it takes to read the account and push it, with a server that does not answer."""
_POLL_SECONDS: Final = 0.02
_MOST_PUSHES: Final = 4
_MARKS_AT_ONCE: Final = 500
"""So that a long list which a restored store lacks does not hold up the next end."""


class _Turn(Stored, frozen=True):
    is_taken: bool


class _Held(NamedTuple):
    """The account as one server enforces it."""

    jwt: str
    issued_at: int
    revocations: dict[str, int]

    @property
    def generation(self) -> int:
        return self.issued_at // nats_auth.GENERATION

    @classmethod
    def of(cls, jwt: str) -> "_Held":
        claims = nats_auth.claims_of(jwt)
        return cls(jwt, claims["iat"], claims["nats"].get("revocations") or {})


class _Servers:
    def __init__(self, system: Bus, account: str) -> None:
        self._system, self._account = system, account

    async def held(self) -> list[_Held | None]:
        """One for each server."""
        status = await self._system.request("$SYS.REQ.SERVER.PING", b"", _REPLY_SECONDS)
        routes = json.loads(status.data)["statsz"].get("routes") or ()
        count = 1 + len({route.get("name") for route in routes})
        replies = await self._ask("INFO", b"", count)
        tokens = [(reply.get("data") or {}).get("jwt") for reply in replies]
        held = [_Held.of(jwt) if jwt else None for jwt in tokens]
        if not any(held):
            raise Unavailable("no NATS server has loaded the account")
        return held + [None] * (count - len(held))

    async def push(self, jwt: str, count: int) -> bool:
        """Whether that many servers have answered."""
        self._system.check_size(jwt.encode(), "the account, with its ended users,")
        replies = await self._ask("CLAIMS.UPDATE", jwt.encode(), count)
        if errors := [reply["error"] for reply in replies if "error" in reply]:
            raise Unavailable(f"NATS refused the account: {errors[0].get('description')}")
        return len(replies) == count

    async def _ask(self, what: str, data: bytes, count: int) -> list[dict[str, Any]]:
        inbox = await self._system.subscribe(self._system.new_inbox())
        replies: list[dict[str, Any]] = []
        try:
            subject = f"$SYS.REQ.ACCOUNT.{self._account}.{what}"
            await self._system.publish(subject, data, inbox.subject)
            with contextlib.suppress(TimeoutError):
                while len(replies) < count:
                    replies.append(json.loads((await inbox.next_msg(_REPLY_SECONDS)).data or "{}"))
        finally:
            await inbox.unsubscribe()
        return replies


class Account:
    def __init__(self, store: Store, system: Bus, authority: AccountAuthority) -> None:
        self._store, self._authority = store, authority
        self._servers = _Servers(system, authority.account)
        self._ended: dict[str, EndedUser] = {}
        self._read_at = 0
        self._system = system
        self.warning: str | None = None
        """Set while the list of ended users is full, or nearly so."""
        self._known: dict[str, int] = {}
        """Outlasts the loss of the store and of NATS's accounts together."""

    async def reconcile(self, ending: Iterable[str] = ()) -> None:
        """Raises Unavailable unless each server that is in the cluster now has it all.

        The users in `ending` are revoked whatever the store says, and even if the list is full.
        Others then wait for room.
        """
        self._known |= dict.fromkeys(ending, _NEVER)
        try:
            held = await self._servers.held()
            wanted = await self._wanted(held)
            if self._is_everywhere(held, wanted) and not (self._unmarked(wanted) or self._spent()):
                return
            async with self._turn():
                # Again, as another controller may have pushed meanwhile.
                wanted = await self._wanted(held := await self._servers.held())
                if not self._is_everywhere(held, wanted):
                    await self._push(held, wanted)
                # Only now is the turn's entry the last, which a witness must be able to find.
                for user in self._spent():
                    with self._store.reaching():
                        subject = f"{ENDED_SUBJECT}.{user}"
                        await self._store.jetstream.purge_stream(stream_of(ACCESS), subject=subject)
                    del self._ended[user]
            unmarked = self._unmarked(wanted)
            for user in sorted(unmarked, key=self._is_refused)[:_MARKS_AT_ONCE]:
                await note_end(self._store, user, unmarked[user])
        except (OSError, nats.errors.Error) as error:
            raise Unavailable(f"NATS failed: {error or type(error).__name__}") from error

    async def _wanted(self, held: list[_Held | None]) -> dict[str, int]:
        generation = self._authority.generation
        if any(each and each.generation > generation for each in held):
            raise Unavailable("the keys were rotated: give this controller the new credentials")
        last = await StreamReader(self._store, stream_of(ACCESS)).last_sequence()
        if last < self._read_at:
            self._ended, self._read_at = {}, 0
        if last != self._read_at:
            self._ended |= await ended_users(self._store, self._read_at)
            self._read_at = last
        now, most = time.time(), most_ended(self._system.max_payload)
        due = {u: e.expires_at or _NEVER for u, e in self._ended.items() if e.is_listed(generation)}
        lists = (each.revocations for each in held if each and each.generation == generation)
        wanted: dict[str, int] = {}
        waiting = 0
        for source in (self._known, *lists, due):
            for user, end in source.items():
                if end + _CLOCK_MARGIN <= now or user in self._authority.services:
                    continue
                if source is due and user not in wanted and len(wanted) >= most:
                    waiting += 1
                else:
                    wanted[user] = max(end, wanted.get(user, 0))
        self._known, self.warning = wanted, crowding(len(wanted) + waiting, most)
        return wanted

    def _unmarked(self, wanted: dict[str, int]) -> dict[str, EndedUser]:
        # The account's own key stays valid until NATS restarts, so no generation ends its users.
        generation = self._authority.generation if self._authority.signing_keys else None
        return {
            user: EndedUser(0, None if end == _NEVER else end, True, generation)
            for user, end in wanted.items()
            if not ((e := self._ended.get(user)) and e.is_refused and e.generation == generation)
        }

    def _is_refused(self, user: str) -> bool:
        return user in self._ended and self._ended[user].is_refused

    def _spent(self) -> list[str]:
        before = time.time() - _CLOCK_MARGIN
        return [user for user, e in self._ended.items() if (e.expires_at or _NEVER) < before]

    def _is_everywhere(self, held: list[_Held | None], wanted: dict[str, int]) -> bool:
        """A server that has not loaded the account may have a stale one on its disk."""
        generation = self._authority.generation
        return all(
            (each.generation, each.revocations) == (generation, wanted) if each else not wanted
            for each in held
        )

    async def _push(self, held: list[_Held | None], wanted: dict[str, int]) -> None:
        known = [each for each in held if each]
        newest = max(known, key=lambda each: each.issued_at)
        jwt = newest.jwt
        if not self._is_everywhere([newest], wanted):
            issued_at = max(newest.issued_at, self._authority.generation * nats_auth.GENERATION) + 1
            jwt = nats_auth.account_jwt(self._authority, wanted, issued_at)
        is_taken = await self._servers.push(jwt, len(held))
        # A server says that it has saved a JWT even if it will not use it.
        after = await self._servers.held()
        if not is_taken or not self._is_everywhere([*filter(None, after)], wanted):
            raise Unavailable("a NATS server has not taken the account")

    async def _read_turn(self) -> tuple[bool, int]:
        """Whether it is taken, and its revision. A damaged entry holds nobody up."""
        entry = await StreamReader(self._store, stream_of(ACCESS)).latest(f"$KV.{ACCESS}.{_TURN}")
        return (entry.data == encode(_Turn(is_taken=True)), entry.sequence) if entry else (False, 0)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """One pushes at a time, or a late push would drop what an earlier one had added."""
        store, seen, since = self._store, -1, 0.0
        while True:
            is_taken, revision = await self._read_turn()
            if revision != seen:
                seen, since = revision, time.monotonic()
            is_free = not is_taken or time.monotonic() - since > _TURN_SECONDS
            if is_free and await store.swap(ACCESS, _TURN, _Turn(is_taken=True), revision):
                break
            await asyncio.sleep(_POLL_SECONDS)
        _, taken = await self._read_turn()
        try:
            async with asyncio.timeout(_TURN_SECONDS):
                yield
        finally:
            with contextlib.suppress(Error):
                await store.swap(ACCESS, _TURN, _Turn(is_taken=False), taken)


@contextlib.asynccontextmanager
async def system_connection(authority: AccountAuthority) -> AsyncIterator[Bus]:
    bus = Bus()
    await bus.open(authority.system, name="capneg-account", inbox=INBOX)
    try:
        yield bus
    finally:
        await bus.shut()


async def replace_signing_keys(old: AccountAuthority, new: AccountAuthority) -> None:
    """End every user that the old keys have signed.

    It takes no turn, as a thief could hold that for ever. Instead it looks again once the turn of
    any controller that had seen the old keys is over.
    """
    issued_at = new.generation * nats_auth.GENERATION + 1
    jwt = nats_auth.account_jwt(replace(new, key=old.key), {}, issued_at)
    async with system_connection(old) as system:
        servers = _Servers(system, new.account)
        try:
            for _ in range(_MOST_PUSHES):
                held = await servers.held()
                if all(each.generation == new.generation for each in held if each):
                    return
                await servers.push(jwt, len(held))
                await asyncio.sleep(_TURN_SECONDS)
        except (OSError, nats.errors.Error) as error:
            raise Unavailable(f"NATS failed: {error or type(error).__name__}") from error
    raise Unavailable("a NATS server does not keep the account's new signing key")


async def forbid_rollups(store: Store) -> None:
    """A message with the header `Nats-Rollup` empties its bucket, and a worker can send one."""
    for bucket in nats_auth.OPERATORS_BUCKETS:
        await update_stream(store, stream_of(bucket), allow_rollup_hdrs=False)
