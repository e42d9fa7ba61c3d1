"""An enrolled agent, connected to the broker."""

import asyncio
import contextlib
import inspect
import os
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from capneg._client.calling import Dialer
from capneg._client.channel import Channel
from capneg._client.clock import Moment
from capneg._client.discovery import Matches
from capneg._client.events import follow
from capneg._client.guard import DEFAULT_MAX_SILENCE, GrantVerifier, Guard, fetch_agreement
from capneg._client.inputs import (
    check_grant_id,
    check_reason,
    check_timeout,
    own_document,
    own_request,
)
from capneg._client.joining import Joiner, JoinSettings, wants_to_join
from capneg._client.lease import Lease
from capneg._client.negotiation import (
    Grant,
    NegotiationCall,
    Proposal,
    accepted_grant,
    fetch_balances,
    fresh_proof,
)
from capneg._client.provider import Advertiser, Approver, Callbacks, OnQuery
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._client.tokens import unverified_claims, verified_claims
from capneg._client.upkeep import Job, stop, upkeep_loop
from capneg._readers import read_credentials, read_text
from capneg._threads import block_on
from capneg_schemas import wire
from capneg_schemas.budgets import Balance
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Descriptor, Exact, agent_name, convert
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.instances import checked_address
from capneg_schemas.signing import PrivateKey, PublicKey, jwks, read_pem_key
from capneg_schemas.wire import (
    MAX_MATCHES,
    MAX_TIMEOUT_SECONDS,
    Cursor,
    Done,
    Event,
    Found,
    KeySet,
    Message,
    Reply,
)

if TYPE_CHECKING:
    from capneg._client.replica import Functions, Replica

R = TypeVar("R", bound=Reply)


def connect(
    credentials: str | os.PathLike[str] | None = None,
    *,
    key: str | os.PathLike[str] | None = None,
    url: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    join: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    join_ca: str | os.PathLike[str] | None = None,
) -> "Agent":
    """Connect as an enrolled agent: `async with connect(…)`, or `await connect(…)` and `close()`.

    `credentials` is the file from `capneg enroll`, by default that of `CAPNEG_CREDS`. `key` is the
    PEM private key of an agent enrolled with `--public-key`. `url` replaces the NATS address in
    the credentials. `timeout` is the seconds that a call may take, retries included.

    In place of credentials, a workload can `join` at that URL with the token in `token_file`, and
    is then an instance of an agent. `join_ca` is the file of that URL's authority. Their defaults
    are `CAPNEG_JOIN`, `CAPNEG_TOKEN_FILE` and `CAPNEG_JOIN_CA`.
    """
    url = url or os.environ.get("CAPNEG_NATS_URL")
    if wants_to_join(credentials, join, token_file, join_ca):
        if key is not None:
            raise InvalidInput("is not for joining: an instance makes its own", field="key")
        settings = JoinSettings.of(join, token_file, join_ca, url)
        return Agent(Joiner(settings), check_timeout(timeout), [settings.token_file])
    found = read_credentials(credentials, AgentCredentials)
    if url:
        found = replace(found, bus=replace(found.bus, url=url))
    named = (credentials, key)
    files = [Path(each).absolute() for each in named if each and '"' not in os.fspath(each)]
    return Agent(Channel(found, _private_key(found, key)), check_timeout(timeout), files)


class Agent:
    """Made by `connect`. One agent may provide and request, with many calls at once."""

    def __init__(
        self, source: Channel | Joiner, timeout: float, files: Sequence[Path] = ()
    ) -> None:
        """`files` hold its secrets, which no served function is let read."""
        self._timeout = timeout
        self._files = files
        self._dialer: Dialer | None = None
        self._replica: Replica | None = None
        self._serving = asyncio.Lock()
        self._joiner = source if isinstance(source, Joiner) else None
        self._known = source if isinstance(source, Channel) else None
        self._renewals: Job | None = None
        self._guards: list[Guard] = []

    @property
    def _channel(self) -> Channel:
        if self._known is None:
            problem = "the agent has not joined yet: use it inside `async with capneg.connect(…)`"
            raise InvalidInput(problem, code="not_connected")
        return self._known

    @cached_property
    def _advertiser(self) -> Advertiser:
        return Advertiser(self._channel)

    @cached_property
    def _earlier_keys(self) -> list[PrivateKey]:
        return [PrivateKey(seed) for seed in self._channel.identity.credentials.earlier_keys]

    @property
    def name(self) -> str:
        return self._channel.name

    @property
    def address(self) -> str:
        """What others delegate to: `AGENT~ID` for an instance, and otherwise the name."""
        return self._channel.address

    @property
    def issuer(self) -> str:
        """The `iss` of this broker's grants."""
        return self._channel.issuer

    async def jwks(self) -> dict[str, Any]:
        """The broker's public keys as a JWKS. If it is unreachable, those in the credentials."""
        if self._channel.is_open:
            with contextlib.suppress(Unavailable):
                found = await self._channel.ask(wire.ListKeys, KeySet, min(2, self._timeout))
                return jwks(*map(PublicKey, found.keys))
        return jwks(*self._channel.broker_keys)

    async def advertise(
        self,
        descriptor: Mapping[str, Any],
        *,
        on_query: OnQuery | None = None,
        approve: Approver | None = None,
        timeout: float | None = None,
    ) -> None:
        """Offer the descriptor in place of any earlier one, for as long as the agent is connected.

        `on_query` narrows it for each requester, by returning the keys that differ. `approve` is
        asked about every grant, and must return True. Either may be async, and refuses by raising
        `Denied`. After `Unavailable`, the earlier descriptor is no longer kept fresh: call again.
        """
        offer = own_document(descriptor, Descriptor, self.name)
        for name, callback in {"on_query": on_query, "approve": approve}.items():
            if not (callback is None or callable(callback)):
                raise InvalidInput("must be a function", field=name)
        await self._advertiser.advertise(
            offer, Callbacks(on_query, approve), self._seconds(timeout)
        )

    async def serve(
        self,
        functions: "Functions",
        *,
        descriptor: Mapping[str, Any] | None = None,
        no_files: bool = False,
        concurrency: int = 64,
        drain: float = 10,
        max_silence: float = DEFAULT_MAX_SILENCE,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        """Advertise the functions as tools, and run the calls that grants allow until it closes.

        `descriptor` adds the keys that signatures cannot give. `no_files` says that no unmarked
        argument names a file. At most `concurrency` calls run at once, and closing gives them
        `drain` seconds. `max_silence` is as for `guard`, and the other `options` are those of
        `advertise`. Serving again replaces the functions and the descriptor.
        """
        # Only here, as the checks of paths take a while to import.
        from capneg._client.replica import (
            Replica,
            Settings,
            account_for_text,
            describe,
            read_functions,
        )

        served, seconds = read_functions(functions), self._seconds(timeout)
        settings = Settings(concurrency, drain, max_silence)
        offer = describe(served, self.name, descriptor)
        checked = own_document(offer, Descriptor, self.name).value
        account_for_text(served, checked, no_files)
        inspect.signature(self.advertise).bind(offer, **options)
        self._channel.bus_for_calls()
        async with self._serving:
            replica = self._replica or Replica(
                self._channel, self._advertiser.check_definition, self._files, settings
            )
            advertise = partial(self.advertise, offer, timeout=seconds, **options)
            await replica.serve(served, checked, settings, advertise, seconds)
            self._replica = replica

    async def accept(self, token: Grant | str, *, timeout: float | None = None) -> Grant:
        """The grant of a token that was delegated to this agent, or kept from before.

        Its decision has the agreement, and no findings.
        """
        token = token.token if isinstance(token, Grant) else token
        unverified_claims(token)
        try:
            claims = verified_claims(token, {k.thumbprint: k for k in self._channel.broker_keys})
        except Denied:
            # The broker may have a key that is newer than these credentials.
            listed = map(PublicKey, (await self._call(wire.ListKeys, KeySet, timeout)).keys)
            claims = verified_claims(token, {key.thumbprint: key for key in listed})
        key = self._key_for(claims.cnf.jkt)
        if (claims.iss, claims.sub) != (self.issuer, self.name):
            raise Denied(f"the grant is {claims.sub}'s, not {self.name}'s", code="wrong_holder")
        if claims.cnf.jkt != key.public.thumbprint:
            raise Denied(f"the grant is bound to another key of {self.name}", code="wrong_holder")
        agreed = claims.agreed or await fetch_agreement(self._channel, claims.jti)
        return accepted_grant(self._channel, token, claims, agreed, key)

    async def withdraw(self, *, timeout: float | None = None) -> None:
        """Stop advertising, and end the standing offer, whichever process left it."""
        await self._advertiser.withdraw()
        fields = {"generation": 0, "digest": "", "standing": True}
        await self._call(wire.Withdraw, wire.Standing, timeout, **fields)

    async def negotiate(
        self, provider: str, request: Mapping[str, Any], *, timeout: float | None = None
    ) -> Grant:
        """Get a new grant to use `provider`. Raises `Rejected` if no agreement exists."""
        seconds = self._seconds(timeout)
        negotiation = NegotiationCall(
            self._channel, *self._check_request(provider, request), seconds
        )
        return await negotiation.settle(seconds)

    async def query(
        self,
        provider: str,
        request: Mapping[str, Any],
        *,
        within: float = MAX_TIMEOUT_SECONDS,
        timeout: float | None = None,
    ) -> Proposal:
        """See what would be granted, to bind or reject it `within` that many seconds from now."""
        checked = self._check_request(provider, request)
        negotiation = NegotiationCall(self._channel, *checked, check_timeout(within, "within"))
        return await negotiation.query(self._seconds(timeout))

    async def find(
        self, request: Mapping[str, Any], *, limit: int = 20, timeout: float | None = None
    ) -> Matches:
        """The providers that could meet the request, best first. Nothing is granted."""
        if not (isinstance(limit, int) and 1 <= limit <= MAX_MATCHES):
            raise InvalidInput(f"must be a whole number from 1 to {MAX_MATCHES}", field="limit")
        checked = Raw(own_request(request, self.name))
        found = await self._call(wire.Find, Found, timeout, request=checked, limit=int(limit))
        return Matches(found)

    def lease(self, provider: str, request: Mapping[str, Any]) -> Lease:
        """With `async with`, keep a current grant to use `provider`."""
        return Lease(self._channel, *self._check_request(provider, request), self._timeout)

    async def delegate(
        self,
        grant: Grant | str,
        agent: str,
        request: Mapping[str, Any],
        *,
        timeout: float | None = None,
    ) -> Grant:
        """Get `agent` a part of a grant (or its token) that this agent holds.

        An instance is named by its `address`. The request may name either of the two agents as
        its `agent`, or neither.
        """
        parent = unverified_claims(grant.token if isinstance(grant, Grant) else grant)
        (name, _), seconds = checked_address(agent, "agent"), self._seconds(timeout)
        if isinstance(request, Mapping) and request.get("agent", self.name) == self.name:
            request = {**request, "agent": name}
        checked = own_request(request, name)
        fields = {"parent": check_grant_id(parent.jti), "delegate": agent}
        negotiation = NegotiationCall(self._channel, parent.aud, checked, seconds, **fields)
        return await negotiation.settle(seconds)

    async def exchange(
        self,
        grant: Grant | str,
        provider: str,
        request: Mapping[str, Any],
        *,
        skill: str | None = None,
        timeout: float | None = None,
    ) -> Grant:
        """Get a grant to use `provider` while serving a skill of a caller's grant (or its token).

        It lies within policy's `skill_tools` for that skill, and ends with the caller's grant.
        `skill` can be left out if that grant has only one, and so can the request's `agent`.
        Check the caller with a guard first: this does not show who sent the token.
        """
        served = unverified_claims(grant.token if isinstance(grant, Grant) else grant)
        if isinstance(request, Mapping):
            request = {"agent": self.name, **request}
        named = None if skill is None else convert(skill, Exact, "skill")
        fields = {"exchanges": check_grant_id(served.jti), "skill": named}
        (name, checked), seconds = self._check_request(provider, request), self._seconds(timeout)
        return await NegotiationCall(self._channel, name, checked, seconds, **fields).settle(
            seconds
        )

    async def revoke(
        self, grant: Grant | str, reason: str | None = None, *, timeout: float | None = None
    ) -> None:
        """End a grant (or the one with that id) that this agent holds, provides or delegated."""
        grant_id = check_grant_id(grant.id if isinstance(grant, Grant) else grant)
        words = "" if reason is None else check_reason(reason)
        await self._call(wire.Revoke, Done, timeout, grant_id=grant_id, reason=words)

    async def budgets(self, grant: Grant | str, *, timeout: float | None = None) -> list[Balance]:
        """What is left of the budgets of a grant (or its token) that this agent holds, provides or
        delegated."""
        claims = unverified_claims(grant.token if isinstance(grant, Grant) else grant)
        grant_id = check_grant_id(claims.jti)
        return await fetch_balances(self._channel, grant_id, self._seconds(timeout))

    def events(self, *, after: str | None = None) -> AsyncGenerator[Event, None]:
        """What happens to this agent's grants from now on, or `after` an event's cursor."""
        if after is not None:
            Cursor.parse(after)
        return follow(self._channel, after, Moment())

    async def guard(self, *, max_silence: float = DEFAULT_MAX_SILENCE) -> Guard:
        """A guard of the grants for this agent as a provider, which lasts until either is closed.

        It denies everything once it could not confirm the revocations for `max_silence` seconds.
        """
        verifier = GrantVerifier(self._channel, max_silence, self._files)
        await verifier.start(self._timeout)
        guard = Guard(verifier, self._advertiser.check_definition)
        self._guards = [*(each for each in self._guards if not each.closed), guard]
        return guard

    def proof(self, token: str, method: str, url: str) -> str:
        """Like `Grant.proof`, for a token that was delegated to this agent or kept from before."""
        return fresh_proof(token, self._key_for(unverified_claims(token).cnf.jkt), method, url)

    async def close(self) -> None:
        """Withdraw the descriptor, let served calls finish, and disconnect. Grants stay valid.

        In a forked child it leaves what the parent connected alone.
        """
        if self._known is None or self._channel.is_inherited:
            return
        self._channel.check_loop()
        try:
            async with self._serving:
                await asyncio.gather(self._advertiser.withdraw(), self._finish_calls())
        finally:
            try:
                await self._channel.close()
            finally:
                renewals, self._renewals = self._renewals, None
                await stop(renewals)

    async def __aenter__(self) -> Self:
        await self._join()
        self._channel.check_loop()
        if not self._channel.is_open:
            await self._channel.open()
            self._dialer = Dialer(self._channel, self._timeout)
            if self._joiner:
                self._renewals = Job(self._channel, self._joiner.keep_renewing)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __repr__(self) -> str:
        return f"<capneg.Agent {self.name if self._known else 'that has not joined yet'}>"

    async def _join(self) -> None:
        """Unless it is enrolled, or has credentials that are fresh or being kept so."""
        if self._joiner and not self._renewals and self._joiner.is_due:
            credentials = await self._joiner.join(self._timeout)
            self._known = self._known or Channel(credentials, self._joiner.key)
            self._known.identity.renew(credentials)

    async def _finish_calls(self) -> None:
        """In this order, as a served function may call others, and may use a guard."""
        replica, self._replica = self._replica, None
        dialer, self._dialer = self._dialer, None
        try:
            if replica:
                await replica.stop()
        finally:
            if dialer:
                await dialer.close()
        await asyncio.gather(*(guard.close() for guard in self._guards))

    def _key_for(self, thumbprint: str) -> PrivateKey:
        earlier = (key for key in self._earlier_keys if key.public.thumbprint == thumbprint)
        return next(earlier, self._channel.key)

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else check_timeout(timeout)

    def _check_request(self, provider: str, request: Mapping[str, Any]) -> tuple[str, bytes]:
        return agent_name(provider, "provider"), own_request(request, self.name)

    async def _call(
        self, kind: type[Message], answer: type[R], timeout: float | None, **fields: Any
    ) -> R:
        return await with_retries(
            lambda seconds: self._channel.ask(kind, answer, seconds, **fields),
            self._seconds(timeout),
            budget=self._channel.retry_budget,
        )


def identified(agent: Agent) -> Agent:
    """Block until it has joined, if it is to join, for a command that needs its name at once."""
    if agent._known is None:
        block_on(upkeep_loop(), agent._join())
    return agent


async def load_agreement(agent: Agent, grant_id: str) -> Agreement:
    """Fetch the agreement of a grant that the agent provides, for a gateway that has no token.

    A function, so that `Agent` shows users nothing but its documented interface.
    """
    return await fetch_agreement(agent._channel, grant_id)


async def withdraw(agent: Agent) -> None:
    """Stop advertising for good, while the agent's guards go on."""
    agent._advertiser.is_retired = True
    await agent._advertiser.withdraw()


async def ask_broker(agent: Agent, kind: type[Message], answer: type[R], **fields: Any) -> R:
    """Send a message that only gateways need, with the usual retries."""
    return await agent._call(kind, answer, None, **fields)


def earliest_time(agent: Agent) -> float:
    """A time that has surely come, even if the machine's clock has just jumped ahead."""
    return agent._channel.clock.earliest()


def _private_key(credentials: AgentCredentials, path: str | os.PathLike[str] | None) -> PrivateKey:
    if path is not None:
        text, source = read_text(path)
        key = PrivateKey(read_pem_key(text, source, "PRIVATE"))
        if key.public.text != credentials.public_key:
            problem = f"is not the key that {credentials.name} was enrolled with"
            raise InvalidInput(problem, source=source)
        return key
    if credentials.private_key is None:
        problem = f"{credentials.name} was enrolled with its own key: name its private key's file"
        raise InvalidInput(problem, field="key")
    return PrivateKey(credentials.private_key)
