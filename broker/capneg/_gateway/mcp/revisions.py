"""Which revision a client speaks, and which it could be brought to."""

from collections.abc import Sequence
from typing import Any, Final

from capneg._gateway.asking import speaking
from capneg._gateway.jsonrpc import INVALID_PARAMS, Fault, Message
from capneg._readers.mcp.server import (
    HANDSHAKE_REVISIONS,
    META,
    OLDEST_REVISION,
    STATELESS_REVISION,
)
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Request

REVISIONS: Final = (STATELESS_REVISION, *HANDSHAKE_REVISIONS)
VERSION_KEY: Final = f"{META}protocolVersion"
CAPABILITIES_KEY: Final = f"{META}clientCapabilities"
UNSUPPORTED_VERSION: Final = -32022
STDIO: Final = "stdio"
STREAMABLE_HTTP: Final = "streamable-http"


def meta_of(message: Message) -> Message:
    params = message.get("params")
    meta = params.get("_meta") if isinstance(params, dict) else None
    return meta if isinstance(meta, dict) else {}


def stated_version(message: Message) -> Any:
    """What a stateless request says that it speaks. None for any other."""
    return meta_of(message).get(VERSION_KEY)


def opens_anew(message: Message, revision: str | None, has_shaken_hands: bool) -> bool:
    """Whether a revision must be agreed first. Until `initialize`, a client may change its era."""
    if "id" not in message or message.get("method") in (None, "ping") or has_shaken_hands:
        return False
    is_stateless = stated_version(message) is not None
    return (
        revision is None
        or message["method"] == "initialize"
        or (is_stateless and revision != STATELESS_REVISION)
    )


def choices(request: Message) -> list[tuple[str, ...]]:
    """The sets of revisions to try in turn, for the request that opens a conversation."""
    if request["method"] == "initialize":
        offer = str(request.get("params", {}).get("protocolVersion", ""))
        known = tuple(revision for revision in HANDSHAKE_REVISIONS if revision <= offer)
        # A later one is a counter-offer, which the client may turn down.
        return list(dict.fromkeys(filter(None, (known, HANDSHAKE_REVISIONS))))
    if (stated := stated_version(request)) is not None:
        return [(STATELESS_REVISION,)] if stated == STATELESS_REVISION else []
    # With no word of its version, any later guess could pass a floor that the client is under.
    return [(OLDEST_REVISION,)]


def check_version(request: Message, revision: str) -> None:
    """Raise unless the request belongs to the revision's era."""
    stated = stated_version(request)
    if revision != STATELESS_REVISION:
        if stated is not None:
            raise unsupported(request, revision)
    elif stated != revision or request["method"] == "initialize":
        raise unsupported(request, revision)
    elif not isinstance(meta_of(request).get(CAPABILITIES_KEY), dict):
        raise Fault(INVALID_PARAMS, f"_meta lacks {CAPABILITIES_KEY}", code="bad_params")


def unsupported(request: Message, agreed: str, cause: str = "") -> Fault:
    asked = stated_version(request) or request.get("params", {}).get("protocolVersion")
    start = "" if agreed == STATELESS_REVISION else ", which starts with initialize"
    problem = f"the agreed revision of MCP is {agreed}{start}{cause and f'; {cause}'}"
    data = {"supported": [agreed], "requested": str(asked or OLDEST_REVISION)[:40]}
    return Fault(UNSUPPORTED_VERSION, problem, code="wrong_version", data=data)


def agreed_revision(agreed: Agreement) -> str | None:
    protocol = agreed.protocol
    is_ours = protocol and protocol.name == "mcp" and protocol.version in REVISIONS
    return protocol.version if protocol and is_ours else None


def fitted(request: Request, revisions: Sequence[str], transport: str) -> Request:
    others = [revision for revision in REVISIONS if revision not in revisions]
    return speaking(request, "mcp", revisions, transport, others=others)
