"""An enrolled agent, connected to the broker."""

import os
import secrets
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any, Self, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from capneg._client.advertiser import Advertiser
from capneg._client.channel import Channel, NoAnswer
from capneg._client.grant import Grant
from capneg._client.retry import DEFAULT_TIMEOUT, check_timeout, with_retries
from capneg._clock import now_millis
from capneg._readers.credentials import read_credentials
from capneg._readers.files import read_text
from capneg_schemas import pem
from capneg_schemas.canonical import Canonical, canonical
from capneg_schemas.convert import convert
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.documents import Descriptor, Request, check_author
from capneg_schemas.errors import InvalidInput, Rejected, Unavailable
from capneg_schemas.fields import agent_name
from capneg_schemas.messages import Decided, GiveUp, Negotiate
from capneg_schemas.signing import PrivateKey, jwks

_Document = TypeVar("_Document", Descriptor, Request)


def connect(
    credentials: str | os.PathLike[str] | None = None,
    *,
    key: str | os.PathLike[str] | None = None,
    url: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> "Agent":
    """Connect as an enrolled agent: `async with connect(…)`, or `await connect(…)` and `close()`.

    `credentials` is the file from `capneg enroll`, by default that of `CAPNEG_CREDS`. `key` is the
    PEM private key of an agent enrolled with `--public-key`. `url` replaces the NATS address in
    the credentials. `timeout` is the seconds that a call may take, retries included.
    """
    found = read_credentials(credentials, AgentCredentials)
    if url := url or os.environ.get("CAPNEG_NATS_URL"):
        found = replace(found, bus=replace(found.bus, url=url))
    return Agent(found, _private_key(found, key), check_timeout(timeout))


class Agent:
    """Made by `connect`. One agent may provide and request, with many calls at once."""

    def __init__(self, credentials: AgentCredentials, key: PrivateKey, timeout: float) -> None:
        self._credentials = credentials
        self._key = key
        self._timeout = timeout
        self._channel = Channel(credentials, key)
        self._advertiser = Advertiser(self._channel)

    @property
    def name(self) -> str:
        return self._credentials.name

    @property
    def issuer(self) -> str:
        """The `iss` of this broker's grants."""
        return self._credentials.broker.issuer

    async def jwks(self) -> dict[str, Any]:
        """The broker's public keys, as a JSON Web Key Set."""
        return jwks(*self._channel.broker_keys)

    async def advertise(
        self, descriptor: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        """Offer the descriptor in place of any earlier one, for as long as the agent is connected.

        After `Unavailable`, the earlier one is no longer kept fresh either: call again.
        """
        offer = self._own(descriptor, Descriptor)
        await self._advertiser.advertise(offer, self._seconds(timeout))

    async def negotiate(
        self, provider: str, request: Mapping[str, Any], *, timeout: float | None = None
    ) -> Grant:
        """Get a new grant to use `provider`. Raises `Rejected` if no agreement exists."""
        provider = agent_name(provider, "provider")
        attempt = partial(
            self._channel.ask,
            Negotiate,
            Decided,
            provider=provider,
            request=Raw(self._own(request, Request).json),
            key=secrets.token_urlsafe(16),
            started=now_millis(),
        )
        try:
            reply = await with_retries(attempt, self._seconds(timeout))
        except Unavailable as error:
            if not isinstance(error, NoAnswer):
                # Only the requester knows which attempt was the last, to be counted once.
                await self._channel.tell(GiveUp)
            raise
        if reply.token is None or reply.expires_at is None:
            raise Rejected(reply.decision, reply.id)
        return Grant(
            id=reply.id,
            provider=provider,
            token=reply.token,
            decision=reply.decision,
            expires_at=reply.expires_at,
            cached=reply.cached,
            _key=self._key,
        )

    async def close(self) -> None:
        """Withdraw the descriptor and disconnect. Grants stay valid until they expire."""
        try:
            await self._advertiser.withdraw()
        finally:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        if not self._channel.is_open:
            await self._channel.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __repr__(self) -> str:
        return f"<capneg.Agent {self.name}>"

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else check_timeout(timeout)

    def _own(self, data: Mapping[str, Any], kind: type[_Document]) -> Canonical[_Document]:
        document = convert(data, kind, kind.__name__.lower())
        check_author(document, self.name)
        return canonical(document)


def _private_key(credentials: AgentCredentials, path: str | os.PathLike[str] | None) -> PrivateKey:
    if path is not None:
        text, source = read_text(path)
        key = PrivateKey(pem.read_key(text, source, "PRIVATE"))
        if key.public.text != credentials.public_key:
            problem = f"is not the key that {credentials.name} was enrolled with"
            raise InvalidInput(problem, source=source)
        return key
    if credentials.private_key is None:
        problem = f"{credentials.name} was enrolled with its own key: name its private key's file"
        raise InvalidInput(problem, field="key")
    return PrivateKey(credentials.private_key)
