"""A gateway's side of the controller: it asks for the instances that it holds for its clients."""

from typing import Any, Final, TypeVar

import msgspec
import nats.errors
from msgspec.structs import replace

from capneg._client.agent import Agent
from capneg._client.channel import Channel, error_of
from capneg._client.joining import InstanceKeys
from capneg._client.retry import NoAnswer
from capneg_schemas import wire
from capneg_schemas.bearers import (
    KIND,
    Admit,
    Admitted,
    GatewayReply,
    Issuers,
    ListIssuers,
    presence_of,
)
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.encoding import UNREADABLE

_SECONDS: Final = 5.0
_DECODER: Final = msgspec.json.Decoder(GatewayReply)

R = TypeVar("R", Issuers, Admitted)


class Sponsor:
    """`resource` is the gateway's URL. It makes one attempt at each request."""

    def __init__(self, agent: Agent, resource: str) -> None:
        self.resource = resource
        self._agent = agent

    async def issuers(self, keys_of: str | None = None) -> Issuers:
        return await self._ask(ListIssuers, Issuers, keys_of=keys_of)

    async def admit(self, token: str, keys: InstanceKeys) -> Admitted:
        admitted = await self._ask(Admit, Admitted, join=keys.request(token))
        # The instance reaches NATS the way that the gateway does.
        own, given = self._agent._channel.identity.credentials.bus, admitted.credentials
        bus = replace(own, jwt=given.bus.jwt, seed=keys.seed)
        return replace(admitted, credentials=replace(given, bus=bus))

    def agent_with(self, credentials: AgentCredentials, keys: InstanceKeys) -> Agent:
        return Agent(Channel(credentials, keys.key), _SECONDS)

    async def _ask(self, kind: type[wire.Message], answer: type[R], **fields: Any) -> R:
        channel = self._agent._channel
        message = channel.message(kind, _SECONDS, fields | {"resource": self.resource})
        subject = wire.from_agent(channel.address, KIND)
        frame = channel.key.frame("message", message)
        try:
            reply = _DECODER.decode(
                (await channel._connected().request(subject, frame, _SECONDS)).data
            )
        except (OSError, nats.errors.Error):
            raise NoAnswer("no controller answers", code="controller_unavailable") from None
        except UNREADABLE as error:
            raise NoAnswer(f"the reply cannot be read: {error}", code="bad_reply") from None
        if isinstance(reply, wire.Failed):
            raise error_of(reply)
        if not isinstance(reply, answer):
            raise NoAnswer("the reply is of the wrong type", code="bad_reply")
        return reply


async def show_presence(agent: Agent) -> None:
    """Or the controller would give its place to another."""

    async def ignore(_: object) -> None:
        pass

    await agent._channel._opened().subscribe(presence_of(agent.address), cb=ignore)


def renew_credentials(agent: Agent, credentials: AgentCredentials) -> None:
    """Its connection moves over to them."""
    agent._channel.identity.renew(credentials)
