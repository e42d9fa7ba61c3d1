"""Admit stock MCP clients by their Bearer tokens, and hold a grant for each token's subject.

A token goes to the controller and nowhere else. Whatever ends a subject's instance or lease, the
controller is asked again, so it alone decides who may return, for all replicas.
"""

import asyncio
import contextlib
import hashlib
import logging
import math
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Self
from weakref import WeakValueDictionary

from cachetools import LRUCache, TTLCache
from starlette.requests import Request
from starlette.responses import Response

from capneg._client import Agent, InstanceKeys, Sponsor, renew_credentials, show_presence
from capneg._gateway.gate import Gate, not_admitted
from capneg._gateway.mcp.issuers import Screened, Subject, TrustedIssuers
from capneg._gateway.mcp.session_table import IDLE_SECONDS, SessionTable
from capneg._gateway.mcp.stand_in import BearerPermit, Features, Revisions, StandIn
from capneg._gateway.web import json_response
from capneg._messages import printable
from capneg._tasks import end
from capneg._token_bucket import TokenBucket
from capneg._upstream import failure
from capneg_schemas.bearers import Admitted
from capneg_schemas.decision import Rejected
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.instances import address_of
from capneg_schemas.records import ORDERED

MOST_CLIENTS: Final = 256
"""Each has a connection to NATS, and a process may often open only 1,024 files."""

_MOST_REMEMBERED: Final = 10_000
_ADMISSIONS_AT_ONCE: Final = 8
_REFUSED_SECONDS: Final = 1
_WATCH_SECONDS: Final = 0.5
_NEXT_GRANT_SECONDS: Final = 3.0
_FORBIDDEN: Final = ("revoked", "not_enrolled", "wrong_version")
"""A new token would not help, so the client is not sent to get one."""

_log = logging.getLogger("capneg")


@dataclass
class _Account:
    """What is kept of a subject between its visits, so that it comes back as the same instance."""

    keys: InstanceKeys = field(default_factory=InstanceKeys)
    admitted_as: tuple[str, str] | None = None
    """The agent and the trust entry that the keys are known under."""
    admissions: TokenBucket = field(default_factory=lambda: TokenBucket(5, 50))


@dataclass
class _Client:
    stand_in: StandIn
    used_at: float
    token: str = field(default="", repr=False)
    """The one that lasts longest, to renew credentials that end before it does."""
    token_ends_at: int = 0
    renew_at: float = math.inf


class _Known(NamedTuple):
    client: _Client
    stand_in: StandIn
    until: int


def bearer_token(request: Request) -> str | None:
    values = request.headers.getlist("authorization")
    scheme, _, token = values[0].partition(" ") if len(values) == 1 else ("", "", "")
    return token.strip() if scheme.lower() == "bearer" else None


class Bearers:
    def __init__(
        self, agent: Agent, url: str, gate: Gate, sessions: SessionTable, features: Features
    ) -> None:
        self._provider = agent.name
        self._sponsor = Sponsor(agent, url)
        self.issuers = TrustedIssuers(self._sponsor)
        self._gate = gate
        self._sessions = sessions
        self._features = features
        self._clients: dict[Subject, _Client] = {}
        self._accounts: LRUCache[Subject, _Account] = LRUCache(_MOST_REMEMBERED)
        self._locks: WeakValueDictionary[Subject, asyncio.Lock] = WeakValueDictionary()
        # Both by a token's hash.
        self._known: LRUCache[bytes, _Known] = LRUCache(_MOST_REMEMBERED)
        self._refused: TTLCache[bytes, Denied] = TTLCache(_MOST_REMEMBERED, _REFUSED_SECONDS)
        self._turns = asyncio.Semaphore(_ADMISSIONS_AT_ONCE)
        self._renewing: set[asyncio.Task[None]] = set()
        self._closing: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        _start(self._watch(), self._renewing)
        return self

    async def __aexit__(self, *_: object) -> None:
        await end(*self._renewing)
        for client in self._clients.values():
            self._drop(client.stand_in)
        await asyncio.gather(self.issuers.aclose(), *self._closing)

    async def authenticate(self, token: str) -> StandIn:
        key = hashlib.sha256(token.encode()).digest()
        if stand_in := self._recall(key):
            return stand_in
        screened = await self.issuers.screen(token)
        # A subject takes one turn at a time, so none can crowd out the others.
        async with self._locks.setdefault(screened.subject, asyncio.Lock()):
            if stand_in := self._recall(key):
                return stand_in
            if refusal := self._refused.get(key):
                raise refusal.with_traceback(None)
            try:
                return await self._admit(token, screened)
            except Denied as denial:
                self._refused[key] = denial
                raise

    async def permit(
        self, token: str, choices: Sequence[Revisions], *, baseline: bool
    ) -> BearerPermit:
        """`choices` are the revisions to try in turn, and `baseline` is as for `Gate.admit`."""
        stand_in = await self.authenticate(token)
        try:
            return await self._permit_of(stand_in, choices, baseline)
        except Error as error:
            # An instance that is cut off while it holds no grant sees only its connection end.
            is_cut_off = error.code in ("revoked", "unauthenticated") or (
                isinstance(error, Unavailable | InvalidInput)
                and await self._is_replaced(token, stand_in)
            )
            if stand_in.is_live and not is_cut_off:
                raise
        self._drop(stand_in)
        return await self._permit_of(await self.authenticate(token), choices, baseline)

    async def refusal(self, request: Request, error: Error) -> Response:
        """For a token that was not admitted, or got no grant."""
        if error.code in ("bad_token", "untrusted_issuer") and not await self.are_admitted():
            return not_admitted(self._gate.without_grant(request))
        self._gate.record_refusal(request, error.code)
        body = failure(None, error)
        if isinstance(error, Rejected) or error.code in _FORBIDDEN:
            return json_response(body, 403)
        if isinstance(error, Denied) and error.code not in ("unconfirmed", "closed", "expired"):
            challenge = self.issuers.challenge(is_invalid=True)
            return json_response(body, 401, {"www-authenticate": challenge})
        seconds = math.ceil(error.retry_after) if isinstance(error, Unavailable) else 1
        return json_response(body, 503, {"retry-after": str(seconds)})

    async def are_admitted(self) -> bool:
        """Whether any issuer is known to be trusted."""
        with contextlib.suppress(Unavailable):
            return bool(await self.issuers.names())
        return False

    async def _permit_of(
        self, stand_in: StandIn, choices: Sequence[Revisions], baseline: bool
    ) -> BearerPermit:
        grant = await stand_in.grant_for(choices)
        ended = self._gate.revocation_of(grant.id)
        if ended and ended.cause not in ORDERED:
            # The guard has heard of a change before the lease.
            await stand_in.after(grant, _NEXT_GRANT_SECONDS, renews=True)
            grant = await stand_in.grant_for(choices)
        permit = await self._gate.admit_held(grant.token, BearerPermit, baseline=baseline)
        permit.stand_in = stand_in
        permit.address = permit.caller = stand_in.owner
        return permit

    async def _is_replaced(self, token: str, stand_in: StandIn) -> bool:
        """Whether the controller no longer admits the token as that instance."""
        screened = await self.issuers.screen(token)
        async with self._locks.setdefault(screened.subject, asyncio.Lock()):
            try:
                return await self._admit(token, screened) is not stand_in
            except Error as error:
                return isinstance(error, Denied)

    def _recall(self, key: bytes) -> StandIn | None:
        known = self._known.get(key)
        if not (known and known.stand_in.is_live and time.time() < known.until):
            return None
        known.client.used_at = time.monotonic()
        return known.stand_in

    async def _admit(self, token: str, screened: Screened, *, is_used: bool = True) -> StandIn:
        """Call it with the subject's lock."""
        subject = screened.subject
        account = self._accounts.setdefault(subject, _Account())
        if not account.admissions.take():
            raise Unavailable("this subject brings new tokens too often", code="rate_limited")
        if (client := self._clients.get(subject)) and not client.stand_in.is_live:
            self._drop(client.stand_in)
        async with self._turns:
            admitted = await self._credentials(token, account)
            client = await self._connect(subject, admitted, account.keys)
        now, stand_in, until = time.time(), client.stand_in, admitted.credentials.expires_at or 0
        if until >= stand_in.expires_at:
            renew_credentials(stand_in.agent, admitted.credentials)
            stand_in.expires_at = until
        if screened.expires_at >= client.token_ends_at:
            client.token, client.token_ends_at = token, screened.expires_at
            client.renew_at = (now + until) / 2 if until < screened.expires_at else math.inf
        if is_used:
            client.used_at = time.monotonic()
        self._known[hashlib.sha256(token.encode()).digest()] = _Known(client, stand_in, until)
        return stand_in

    async def _credentials(self, token: str, account: _Account) -> Admitted:
        """With new keys if the subject's were ended, as they are with the entry that knew them."""
        try:
            admitted = await self._sponsor.admit(token, account.keys)
        except Denied as denial:
            if denial.code not in ("instance_ended", "instance_changed"):
                raise
        else:
            admitted_as = admitted.credentials.name, admitted.trust
            if account.admitted_as in (None, admitted_as):
                account.admitted_as = admitted_as
                return admitted
        account.keys, account.admitted_as = InstanceKeys(), None
        admitted = await self._sponsor.admit(token, account.keys)
        account.admitted_as = admitted.credentials.name, admitted.trust
        return admitted

    async def _connect(self, subject: Subject, admitted: Admitted, keys: InstanceKeys) -> _Client:
        """Unless that instance is connected."""
        credentials = admitted.credentials
        if client := self._clients.get(subject):
            address = address_of(credentials.name, credentials.instance)
            if client.stand_in.is_live and client.stand_in.agent.address == address:
                return client
            self._drop(client.stand_in)
        agent = await self._sponsor.agent_with(credentials, keys)
        await show_presence(agent)
        owner = f"{agent.name} ({admitted.trust}: {subject.name})"
        stand_in = StandIn(agent, self._provider, self._features, owner)
        stand_in.expires_at = credentials.expires_at or 0
        if subject not in self._clients and not self._make_room():
            await agent.close()
            raise Unavailable(f"{MOST_CLIENTS} clients are at work, which is the most", code="busy")
        client = self._clients[subject] = _Client(stand_in, time.monotonic())
        _log.info("%s stands in for %s", agent.address, printable(owner))
        return client

    def _make_room(self) -> bool:
        if len(self._clients) < MOST_CLIENTS:
            return True
        clients = self._clients
        idle = sorted(clients, key=lambda s: (clients[s].stand_in.is_live, clients[s].used_at))
        return any(map(self._forget, idle))

    def _forget(self, subject: Subject) -> bool:
        """With its sessions, unless one is at work."""
        stand_in = self._clients[subject].stand_in
        if self._sessions.is_at_work(stand_in.owner):
            return False
        self._sessions.end_all_of(stand_in.owner)
        self._drop(self._clients.pop(subject).stand_in)
        return True

    def _drop(self, stand_in: StandIn) -> None:
        if not stand_in.is_dropped:
            stand_in.is_dropped = True
            _start(stand_in.close(), self._closing)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for subject, client in list(self._clients.items()):
                if time.monotonic() > client.used_at + IDLE_SECONDS and self._forget(subject):
                    continue
                if not client.stand_in.is_live:
                    self._drop(client.stand_in)
                elif time.time() >= client.renew_at:
                    client.renew_at = math.inf
                    _start(self._renew(subject, client), self._renewing)

    async def _renew(self, subject: Subject, client: _Client) -> None:
        async with self._locks.setdefault(subject, asyncio.Lock()):
            try:
                screened = Screened(subject, client.token_ends_at)
                await self._admit(client.token, screened, is_used=False)
            except Denied:
                self._drop(client.stand_in)
            except Error:
                left = client.stand_in.expires_at - time.time()
                client.renew_at = time.time() + left / 10


def _start(work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
