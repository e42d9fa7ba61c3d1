"""The guard. `check` only reads what background tasks keep current, so any thread may call it."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Final

from capneg._client.channel import Channel
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._guard.amounts import Amount, as_items, check_amounts, read_amounts
from capneg._guard.calls import CallLog
from capneg._guard.known import KnownTokens, Verified
from capneg._guard.proofs import proofs_of
from capneg._guard.tokens import Clearance
from capneg._guard.watch import Watch
from capneg._tasks import end
from capneg_schemas.canonical import digest, encode
from capneg_schemas.decision import Agreement, holds
from capneg_schemas.errors import Denied, Error, InvalidInput
from capneg_schemas.messages import Load
from capneg_schemas.replies import Loaded

DEFAULT_MAX_SILENCE: Final = 15.0
"""Long enough to outlast the election of a new JetStream leader."""

_SILENCE_BOUNDS: Final = (0.5, 3600)
_MOST_AGREEMENTS: Final = 256

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class NotText:
    """Stands for a name or a path that is not text. A model may have chosen it, so it is denied."""

    type_name: str

    def __str__(self) -> str:
        return f"<{self.type_name}>"


class Guard:
    """Made by `Agent.guard`."""

    def __init__(self, channel: Channel, max_silence: float) -> None:
        least, most = _SILENCE_BOUNDS
        if not (isinstance(max_silence, int | float) and least <= max_silence <= most):
            raise InvalidInput(f"must be from {least} to {most} seconds", field="max_silence")
        self._channel = channel
        self._pid = os.getpid()
        self._max_silence = max_silence
        self._loop = asyncio.get_running_loop()
        self._watch = Watch(channel, max_silence)
        self._calls = CallLog(channel.spare())
        self._sending: asyncio.Task[None] | None = None
        self._proofs = proofs_of(channel.issuer, channel.name)
        self._tokens = KnownTokens(channel.issuer, channel.name)
        self._agreements: dict[str, Agreement] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self.closed = False

    @property
    def lost_calls(self) -> int:
        """How many checks could not be sent to the audit, those that closing left unsent too."""
        return self._calls.lost + (self._calls.waiting if self.closed else 0)

    def check(
        self,
        token: str,
        *,
        caller: str | None = None,
        proof: str | None = None,
        method: str | None = None,
        url: str | None = None,
        tool: str | None = None,
        skill: str | None = None,
        feature: str | None = None,
        read: _Path | None = None,
        write: _Path | None = None,
        limits: Mapping[str, float | Decimal] | None = None,
    ) -> Clearance:
        """Raise `Denied` unless the token's holder may do all that is given, now.

        `caller` is the name that the transport authenticated; `proof` is the request's DPoP proof,
        which needs its `method` and `url`. `limits` has what the call uses of each.
        """
        request = None if proof is None else _request(method, url)
        amounts = None if limits is None else read_amounts(limits)
        items = _read_items(tool=tool, skill=skill, feature=feature, read=read, write=write)
        if not (items or amounts):
            raise InvalidInput("nothing to check: give tool, skill, feature, read or write")
        now, grant_id, denial = self._watch.now(), None, "internal"
        try:
            grant = self._verify(token)
            grant_id = grant.id
            self._check_standing(grant, now)
            if caller is None and proof is None:
                raise Denied("nothing shows who is calling: give caller or proof", code="no_holder")
            if caller is not None and caller != grant.holder:
                raise Denied("the grant is another agent's", code="wrong_holder")
            if request:
                self._proofs.take(proof, grant, *request, now)
                caller = grant.holder
            agreed = self._agreement(grant)
            _check_call(agreed, items, amounts)
            denial = ""
            return grant.clearance or Clearance(grant.id, grant.holder, grant.expires_at, agreed)
        except Denied as error:
            denial = error.code
            raise
        finally:
            used = items | as_items(amounts) if amounts else items
            self._calls.note((now, grant_id, caller, used.items(), denial or None, False))

    async def load(self, token: str) -> None:
        """Fetch an agreement that was too large for its token. For any other, it does nothing."""
        await self._load(self._verify(token))

    async def close(self) -> None:
        """Send the last calls to the audit. From now on every check is denied."""
        self.closed = True
        if os.getpid() != self._pid:
            return
        await end(self._sending, *self._loading.values())
        await self._watch.stop()
        if self._channel.is_open:
            await self._calls.flush(self._channel)

    async def _start(self, timeout: float) -> None:
        try:
            await self._watch.start(timeout)
        except BaseException:
            await self._watch.stop()
            raise
        self._sending = asyncio.create_task(self._calls.keep_sending(self._channel))

    async def _admit(
        self, token: str, proof: str, method: str, url: str
    ) -> tuple[Verified, Agreement]:
        """For a gateway, which then checks the items itself and records them with `_note`."""
        grant_id = None
        try:
            grant = self._verify(token)
            grant_id = grant.id
            self._confirm(grant)
            self._proofs.take(proof, grant, method, url, self._watch.now())
            await self._load(grant)
            return grant, self._agreement(grant)
        except Denied as denial:
            self._note(grant_id, None, [("http", method)], denial.code, False)
            raise

    def _confirm(self, grant: Verified) -> None:
        self._check_standing(grant, self._watch.now())

    def _note(
        self,
        grant_id: str | None,
        caller: str | None,
        items: Sequence[tuple[str, object]],
        denial: str | None,
        observed: bool,
    ) -> None:
        self._calls.note((self._watch.now(), grant_id, caller, items, denial, observed))

    def _verify(self, token: str) -> Verified:
        # Before any lock is taken: a thread that the fork left behind may hold it. The id is
        # asked for each time, as a server that forks in C need not run Python's fork hooks.
        if (pid := os.getpid()) != self._pid:
            if self._calls.pid != pid:
                self._calls = CallLog(self._channel.spare())
            problem = (
                "the guard was made before this process was forked, so it hears of no revocation: "
                "connect and make a guard after the fork"
            )
            raise Denied(problem, code="forked")
        return self._tokens.verify(token, self._watch.keys)

    def _check_standing(self, grant: Verified, now: float) -> None:
        if self.closed:
            raise Denied("the guard is closed", code="closed")
        if now >= grant.honoured_until:
            raise Denied("the grant has expired", code="expired")
        revoked = self._watch.revoked
        if entry := revoked.get(grant.id):
            raise Denied(f"the grant is revoked: {entry.reason}", code="revoked")
        for ancestor in grant.ancestors:
            if ancestor in revoked:
                raise Denied("a grant that it was delegated from is revoked", code="revoked")
        if (silence := self._watch.silence) > self._max_silence:
            problem = f"the guard could not confirm the revocations for {silence:.1f} s"
            trouble = self._watch.trouble
            raise Denied(f"{problem}: {trouble}" if trouble else problem, code="unconfirmed")

    def _agreement(self, grant: Verified) -> Agreement:
        """What is enforced. Nobody may change it, so it is never handed to a user."""
        if grant.shared:
            return grant.shared.agreed
        if agreed := self._agreements.get(grant.agreed_digest):
            return agreed
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._fetch_aside, grant)
        problem = "the agreement is too large for its token: first await guard.load(token)"
        raise Denied(problem, code="not_loaded")

    async def _load(self, grant: Verified) -> None:
        if grant.clearance is None and grant.agreed_digest not in self._agreements:
            await self._fetch(grant)

    def _fetch_aside(self, grant: Verified) -> None:
        async def fetch() -> None:
            with contextlib.suppress(Error):
                await self._fetch(grant)

        key = grant.agreed_digest
        if key not in self._loading and not self.closed:
            self._loading[key] = asyncio.create_task(fetch())
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))

    async def _fetch(self, grant: Verified) -> None:
        loaded = await with_retries(
            lambda seconds: self._channel.ask(Load, Loaded, seconds, grant_id=grant.id),
            DEFAULT_TIMEOUT,
        )
        if len(self._agreements) >= _MOST_AGREEMENTS:
            del self._agreements[next(iter(self._agreements))]
        # Filed by its own digest, so that it can only serve the grants that name it.
        self._agreements[digest(encode(loaded.agreed))] = loaded.agreed


def _request(method: object, url: object) -> tuple[str, str]:
    if isinstance(method, str) and isinstance(url, str):
        return method, url
    problem = "a proof is for one request: give that request's method and url, as text"
    raise InvalidInput(problem, field="url" if isinstance(method, str) else "method")


def _read_items(**given: object) -> dict[str, str | NotText]:
    items: dict[str, str | NotText] = {}
    for kind, value in given.items():
        if value is not None:
            is_path = kind in ("read", "write") and isinstance(value, os.PathLike)
            item = value.__fspath__() if is_path else value  # type: ignore[attr-defined]
            items[kind] = item if isinstance(item, str) else NotText(type(item).__name__)
    return items


def _check_call(
    agreed: Agreement, items: Mapping[str, str | NotText], amounts: Mapping[str, Amount] | None
) -> None:
    for kind, item in items.items():
        if isinstance(item, NotText):
            raise Denied(f"{kind} is {item}, not text", code="not_granted")
        if not holds(agreed, kind, item):
            raise Denied(f"the grant does not cover {kind} {item[:200]!r}", code="not_granted")
    if amounts:
        check_amounts(amounts, agreed.limits)
