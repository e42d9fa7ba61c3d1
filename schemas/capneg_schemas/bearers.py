"""What a gateway and the controller say to each other about the bearers of tokens.

The gateway's messages are signed like any agent's. The replies are not: the controller has no key
of the broker's, and no agent can publish to another's inbox.
"""

import re
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.joining import Join
from capneg_schemas.wire import Failed, Message, inbox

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


def presence_of(address: str) -> str:
    """A gateway subscribes to this for as long as it holds the instance, and need not answer."""
    return f"{inbox(address)}.present"


def gateway_named(audience: object) -> str | None:
    """The URL of the `mcp serve` that it would stand for, with or without `/mcp`, in one spelling.

    None for all but an HTTP URL.
    """
    if not (url := re.fullmatch(r"(https?://[^/]+)(.*)", str(audience), re.IGNORECASE | re.DOTALL)):
        return None
    origin = url[1].lower()
    origin = origin.removesuffix(":443" if origin.startswith("https") else ":80")
    return f"{origin}{url[2].rstrip('/').removesuffix('/mcp')}/mcp"


def is_gateway_url(audience: object) -> bool:
    """Whether it is such a URL in full. A token for that never joins."""
    return bool(gateway_named(audience)) and str(audience).lower().rstrip("/").endswith("/mcp")
