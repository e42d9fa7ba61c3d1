"""One negotiation, from the requester's side: in one call, or a step at a time."""

import secrets
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import Raw

from capneg._client.channel import Channel, NoAnswer
from capneg._client.grant import Grant
from capneg._client.inputs import check_reason
from capneg._client.retry import check_timeout, with_retries
from capneg._client.tracing import Trace
from capneg._clock import now_millis
from capneg_schemas.decision import Decision
from capneg_schemas.errors import InvalidInput, Rejected, Unavailable
from capneg_schemas.headers import AFTER
from capneg_schemas.messages import Bind, Decline, GiveUp, Negotiate, Query, kind_of
from capneg_schemas.replies import Decided, Proposed

R = TypeVar("R", bound=Decided | Proposed)


class Negotiation:
    """`within` is the seconds that both parties have for a handshake."""

    def __init__(
        self, channel: Channel, provider: str, request: bytes, within: float, **fields: str | None
    ) -> None:
        self._channel = channel
        self._provider = provider
        self._holder = fields.get("delegate") or channel.name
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
            raise _silence(self._channel.name)

    async def _send(
        self, kind: type[Negotiate], answers: tuple[type[R], ...], timeout: float, **more: Any
    ) -> R:
        with self._trace.step(kind_of(kind)) as headers:
            reply = await self._keep_asking(kind, answers, timeout, headers, more)
            outcome = reply.decision.outcome if isinstance(reply, Decided) else "proposed"
            self._trace.note(reply.id, outcome)
            return reply

    async def _keep_asking(
        self,
        kind: type[Negotiate],
        answers: tuple[type[R], ...],
        timeout: float,
        headers: dict[str, str],
        more: dict[str, Any],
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
        try:
            with self._channel.bells.hearing("bell.handshake", about=first_key) as rung:
                return await with_retries(
                    attempt, timeout, wake=rung, final=final, budget=self._channel.retry_budget
                )
        except Unavailable as error:
            is_silence = error.code == "awaiting_provider"
            if not isinstance(error, NoAnswer):
                # Only the requester knows which attempt was the last, to be counted once.
                cause = "handshake_timeout" if is_silence else error.code
                await self._channel.tell(GiveUp, {AFTER: cause})
            if is_silence:
                raise _silence(self._provider) from None
            raise

    def _grant(self, reply: Decided) -> Grant:
        if reply.token is None or reply.expires_at is None:
            raise Rejected(reply.decision, reply.id)
        return Grant(
            id=reply.id,
            provider=self._provider,
            holder=self._holder,
            token=reply.token,
            decision=reply.decision,
            expires_at=reply.expires_at,
            cached=reply.cached,
            _key=self._channel.key if self._holder == self._channel.name else None,
        )


@dataclass(frozen=True)
class Proposal:
    """What `Agent.query` returns: what would be granted. It permits nothing until it is bound."""

    id: str
    provider: str
    decision: Decision = field(repr=False)
    _negotiation: Negotiation = field(repr=False)
    _digest: str = field(repr=False)
    _timeout: float = field(repr=False)

    async def bind(self, *, timeout: float | None = None) -> Grant:
        """Get a grant of exactly this. Raises `Rejected` if the provider refuses it."""
        seconds = self._timeout if timeout is None else check_timeout(timeout)
        return await self._negotiation.bind(self._digest, seconds)

    async def reject(self, reason: str = "not wanted") -> None:
        """End the handshake with no grant. The audit records the reason."""
        await self._negotiation.decline(check_reason(reason), self._timeout)


def _silence(party: str) -> Unavailable:
    return Unavailable(f"{party} did not answer in time", code="handshake_timeout")
