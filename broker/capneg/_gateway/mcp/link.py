"""One connection to an MCP server, over any transport."""

from collections.abc import Mapping
from typing import Protocol

from capneg._gateway.jsonrpc import Id, Message
from capneg_schemas.errors import Error


class Inbox(Protocol):
    def received(self, message: Message, during: Id | None) -> None:
        """`during` is the request on whose stream it came, if the transport tells."""

    def ended(self, cause: Error) -> None:
        """Nothing more will come."""


class Link(Protocol):
    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        """Hand the message over. Raises `Unavailable`."""

    async def close(self) -> None: ...
