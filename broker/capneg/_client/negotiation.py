"""A negotiation from the requester's side, in one call or a step at a time, and its grant."""

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from msgspec import Raw

from capneg._client.calling import Tool, dialer_of
from capneg._client.channel import Channel
from capneg._client.inputs import check_reason, check_texts, check_timeout
from capneg._client.orders import Order, Ticket, tool_name
from capneg._client.retry import DEFAULT_TIMEOUT, NoAnswer, with_retries
from capneg._client.tokens import unverified_claims
from capneg._client.tracing import Trace
from capneg._clock import now_millis
from capneg_schemas.budgets import Balance
from capneg_schemas.decision import Agreement, Decision, Rejected
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.grant import Claims, sign_proof
from capneg_schemas.instances import address_of, split_address
from capneg_schemas.signing import PrivateKey
from capneg_schemas.wire import (
    AFTER,
    Bind,
    BudgetList,
    Decided,
    Decline,
    GiveUp,
    ListBudgets,
    Negotiate,
    Proposed,
    Query,
    kind_of,
)

R = TypeVar("R", bound=Decided | Proposed)


@dataclass(frozen=True, kw_only=True)
class Grant:
    """What `Agent.negotiate` returns."""

    id: str
    provider: str
    holder: str = ""
    """The agent that may use it: the requester, or its delegate."""
    token: str = field(repr=False)
    """A compact JWS, for the provider."""
    decision: Decision = field(repr=False, compare=False)
    expires_at: int
    """Unix seconds."""
    cached: bool
    """Whether the decision came from the cache. The grant is new either way."""
    _key: PrivateKey | None = field(repr=False, compare=False)
    _origin: "_Origin" = field(repr=False, compare=False)

    @property
    def address(self) -> str:
        """The holder's: its name, unless it is an instance."""
        return address_of(self.holder, unverified_claims(self.token).cnf.instance)

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        wait: float = 0,
    ) -> Any:
        """Have one replica of the provider run the tool, at most once, and return its result.

        With no `timeout`, it may take as long as the grant lasts. `wait` is the seconds to wait for
        a person's confirmation. Raises `Denied` for a refusal, `InvalidInput` for arguments that do
        not fit, `CallFailed` if the function raised, and `Unavailable` otherwise.
        """
        order = Order(tool_name(tool), arguments, timeout, wait)
        return await dialer_of(self._origin.channel).call(self._ticket, order)

    async def stream(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        wait: float = 0,
    ) -> AsyncGenerator[Any, None]:
        """Like `call`, for each item that the tool yields. Closing it cancels the call."""
        order = Order(tool_name(tool), arguments, timeout, wait, streams=True)
        answers = dialer_of(self._origin.channel).answers(self._ticket, order)
        async with contextlib.aclosing(answers):
            async for item in answers:
                yield item

    async def tools(self, *, timeout: float | None = None) -> list[Tool]:
        """The granted tools that a replica serves, with their schemas narrowed to this grant."""
        dialer = dialer_of(self._origin.channel)
        return await dialer.tools(self._ticket, timeout)

    @cached_property
    def _ticket(self) -> Ticket:
        if self._key is None:
            problem = f"the grant is {self.holder}'s, which can `accept` its token and call"
            raise Denied(problem, code="wrong_holder")
        issued_at = unverified_claims(self.token).iat
        times, agreed = (issued_at, self.expires_at), self.decision.agreed
        return Ticket(self.id, self.provider, self.token, *times, self._key, agreed)

    async def budgets(self, *, timeout: float = DEFAULT_TIMEOUT) -> list[Balance]:
        """What is left of each of the agreement's budgets."""
        if (channel := self._origin.channel) is None:
            problem = "a copy of a grant has no connection: use `agent.budgets(grant)`"
            raise InvalidInput(problem, code="not_connected")
        return await fetch_balances(channel, self.id, check_timeout(timeout))

    def proof(self, method: str, url: str) -> str:
        """A fresh DPoP proof (RFC 9449) that one HTTP request comes from the grant's holder."""
        if self._key is None:
            raise InvalidInput(f"only {self.holder} can prove that it holds this: use its `proof`")
        return fresh_proof(self.token, self._key, method, url)

    def headers(self, method: str, url: str) -> dict[str, str]:
        """The token and a fresh proof, as a gateway expects them with one HTTP request."""
        return {"Authorization": f"DPoP {self.token}", "DPoP": self.proof(method, url)}


@dataclass(frozen=True)
class _Origin:
    """The connection that a grant came over. A grant is pickled without it."""

    channel: Channel | None = None

    def __reduce__(self) -> tuple[type["_Origin"], tuple[()]]:
        return _Origin, ()


def ticket_of(grant: Grant) -> Ticket:
    """A function, so that `Grant` shows users nothing but its documented interface."""
    return grant._ticket


def accepted_grant(
    channel: Channel, token: str, claims: Claims, agreed: Agreement, key: PrivateKey
) -> Grant:
    """A token has the agreement, but not the findings that led to it."""
    return Grant(
        id=claims.jti,
        provider=claims.aud,
        holder=claims.sub,
        token=token,
        decision=Decision("agreed", None, agreed, ()),
        expires_at=claims.exp,
        cached=False,
        _key=key,
        _origin=_Origin(channel),
    )


async def fetch_balances(channel: Channel, grant_id: str, timeout: float) -> list[Balance]:
    ask = partial(channel.ask, ListBudgets, BudgetList, grant_id=grant_id)
    return list((await with_retries(ask, timeout, budget=channel.retry_budget)).balances)


def fresh_proof(token: str, key: PrivateKey, method: str, url: str) -> str:
    check_texts(method=method, url=url)
    nonce = secrets.token_urlsafe(16)
    return sign_proof(token, key, method, url, now=int(time.time()), nonce=nonce)


class NegotiationCall:
    """All of its messages carry one idempotency key, so retries yield one grant.

    `within` is the seconds that both parties have for a handshake.
    """

    def __init__(
        self, channel: Channel, provider: str, request: bytes, within: float, **fields: str | None
    ) -> None:
        self._channel = channel
        self._provider = provider
        self._holder = fields.get("delegate") or channel.address
        self._key = secrets.token_urlsafe(16)
        self._started = now_millis()
        self._within = max(1, int(within * 1000))
        self._fields = {"provider": provider, "request": Raw(request), **fields}
        self._trace = Trace(channel.name, provider)

    async def settle(self, timeout: float) -> Grant:
        return self._grant(await self._send(Negotiate, (Decided,), timeout))

    async def query(self, timeout: float) -> "Proposal":
        reply = await self._send(Query, (Proposed, Decided), timeout)
        if isinstance(reply, Decided):
            raise Rejected(reply.decision, reply.id)
        return Proposal(reply.id, self._provider, reply.decision, self, reply.proposal, timeout)

    async def bind(self, proposal: str, timeout: float) -> Grant:
        self._check_time()
        try:
            reply = await self._send(Bind, (Decided,), timeout, proposal=proposal)
        except InvalidInput as error:
            if error.code != "out_of_order":
                raise
            # Redis has lost the handshake. The same query starts it again.
            await self.query(timeout)
            reply = await self._send(Bind, (Decided,), timeout, proposal=proposal)
        return self._grant(reply)

    async def decline(self, reason: str, timeout: float) -> None:
        self._check_time()
        await self._send(Decline, (Decided,), timeout, reason=reason)

    def _check_time(self) -> None:
        if now_millis() > self._started + self._within:
            raise _handshake_timeout(self._channel.name)

    async def _send(
        self, kind: type[Negotiate], answers: tuple[type[R], ...], timeout: float, **more: Any
    ) -> R:
        fields = {**self._fields, "started": self._started, "within": self._within, **more}
        channel, first_key = self._channel, self._key

        async def attempt(seconds: float) -> R:
            try:
                message = channel.message(kind, seconds, fields | {"key": self._key})
                return await channel.send(message, answers, seconds, headers)
            except Unavailable as error:
                headers[AFTER] = error.code
                if error.code == "awaiting_provider":
                    # Asking again is then a step of the handshake, and no retry.
                    del headers[AFTER]
                if error.code == "changed" and kind is Negotiate:
                    # The old key would only find the same record again.
                    self._key = first_key + secrets.token_urlsafe(6)
                raise

        final = ("handshake_timeout",) if kind is Negotiate else ("handshake_timeout", "changed")
        with self._trace.step(kind_of(kind)) as headers:
            try:
                with channel.notifications.watch("bell.handshake", about=first_key) as wake:
                    reply = await with_retries(
                        attempt, timeout, wake=wake, final=final, budget=channel.retry_budget
                    )
            except Unavailable as error:
                raise await self._given_up(error) from None
            outcome = reply.decision.outcome if isinstance(reply, Decided) else "proposed"
            self._trace.note({"capneg.negotiation.id": reply.id, "capneg.outcome": outcome})
            return reply

    async def _given_up(self, error: Unavailable) -> Unavailable:
        if error.code == "awaiting_provider":
            error = _handshake_timeout(self._provider)
        if not isinstance(error, NoAnswer):
            # For the broker's metrics: only the requester knows that this attempt was the last.
            await self._channel.tell(GiveUp, {AFTER: error.code})
        return error

    def _grant(self, reply: Decided) -> Grant:
        if reply.token is None or reply.expires_at is None:
            raise Rejected(reply.decision, reply.id)
        return Grant(
            id=reply.id,
            provider=self._provider,
            holder=split_address(self._holder)[0],
            token=reply.token,
            decision=reply.decision,
            expires_at=reply.expires_at,
            cached=reply.cached,
            _key=self._channel.key if self._holder == self._channel.address else None,
            _origin=_Origin(self._channel),
        )


@dataclass(frozen=True)
class Proposal:
    """What `Agent.query` returns: what would be granted. It permits nothing until it is bound."""

    id: str
    provider: str
    decision: Decision = field(repr=False)
    _negotiation: NegotiationCall = field(repr=False)
    _digest: str = field(repr=False)
    _timeout: float = field(repr=False)

    async def bind(self, *, timeout: float | None = None) -> Grant:
        """Get a grant of exactly this. Raises `Rejected` if the provider refuses it."""
        seconds = self._timeout if timeout is None else check_timeout(timeout)
        return await self._negotiation.bind(self._digest, seconds)

    async def reject(self, reason: str = "not wanted") -> None:
        """End the handshake with no grant. The audit records the reason."""
        await self._negotiation.decline(check_reason(reason), self._timeout)


def _handshake_timeout(party: str) -> Unavailable:
    return Unavailable(f"{party} did not answer in time", code="handshake_timeout")
