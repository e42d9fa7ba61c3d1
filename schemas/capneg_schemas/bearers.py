"""What a gateway and the controller say to each other about the bearers of tokens.

The gateway's messages are signed like any agent's. The replies are not: the controller has no key
of the broker's, and no agent can publish to another's inbox.
"""

import re
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.joining import Join
from capneg_schemas.wire import Failed, Message

KIND: Final = "admit"
"""The last token of the subject, for both messages."""
MAX_TOKEN_LENGTH: Final = 32 << 10

_Url = Annotated[str, Meta(max_length=1024)]


class ListIssuers(Message, frozen=True, kw_only=True, tag="list_issuers"):
    """Whose tokens the gateway at the URL `resource` can admit, and the keys of one of them."""

    resource: _Url
    keys_of: _Url | None = None


class Admit(Message, frozen=True, kw_only=True, tag="admit"):
    """Make or renew the instance that the gateway holds for a token's bearer."""

    resource: _Url
    join: Join


class PublishedKey(Struct, frozen=True):
    """`source` tells apart the issuers that have one name, as Kubernetes clusters often do."""

    source: str
    jwk: dict[str, Any]
    algorithms: tuple[str, ...]


class Issuers(Struct, frozen=True, tag="issuers"):
    """Those that are trusted for this gateway alone come first."""

    names: tuple[str, ...]
    keys: tuple[PublishedKey, ...] = ()
    is_incomplete: bool = False
    """Whether some keys could not be fetched."""


class Admitted(Struct, frozen=True, tag="admitted"):
    credentials: AgentCredentials
    trust: str


GatewayMessage = ListIssuers | Admit
GatewayReply = Issuers | Admitted | Failed


def is_gateway_url(audience: object) -> bool:
    """Whether it could be the URL of an `mcp serve`. A token for that never joins."""
    return bool(re.fullmatch(r"https?://.+/mcp/?", str(audience), re.IGNORECASE | re.DOTALL))
