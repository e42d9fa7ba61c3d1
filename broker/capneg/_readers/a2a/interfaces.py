"""Where a card's agent listens. Each version stays tied to the transports and URLs it came with."""

import re
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from capneg._readers.a2a.members import first_of, members
from capneg._readers.foreign import Origin, quoted, spelled
from capneg_schemas.terms import NONE
from capneg_schemas.versions import Rank, rank

MAX_INTERFACES: Final = 64
MAX_VERSIONS: Final = 16

_JSONRPC: Final = "JSONRPC"
_BINDINGS: Final = {
    **dict.fromkeys(("jsonrpc", "jsonrpc2", "jsonrpc20", "jsonrpchttp", "httpjsonrpc"), _JSONRPC),
    **dict.fromkeys(("httpjson", "rest", "httprest", "resthttp", "httpjsonrest"), "HTTP+JSON"),
    "grpc": "GRPC",
}
_SINCE_0_2: Final = {
    "securitySchemes",
    "security",
    "securityRequirements",
    "supportedInterfaces",
    "additionalInterfaces",
    "preferredTransport",
    "supportsAuthenticatedExtendedCard",
}
_ADDRESS: Final = re.compile(
    r"[a-z][a-z\d+.-]*:///?[^\s/?#:]\S*|(?:[\w.-]+|\[[\da-f:]+]):\d+(?:/\S*)?", re.IGNORECASE
)
_PLACEHOLDER: Final = re.compile(
    r"[<>{}]|\$[A-Z(]|YOUR[_-]|REPLACE|CHANGE_?ME|PLACEHOLDER|(?i:[/.]your[_-])|__[A-Z_]+__"
)


class _Declared(NamedTuple):
    """An interface as the card states it, with its gaps."""

    url: object
    transport: object
    versions: list[str]


class _Interface(NamedTuple):
    version: str
    transport: str
    url: str | None


def connection_fields(card: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """A descriptor's protocols, transport option, constraints and endpoints."""
    interfaces = list(dict.fromkeys(_interfaces(card, origin)))
    if not interfaces:
        raise origin.error("has no interface with a transport that can be named")
    versions: dict[Rank, str] = {}
    for interface in interfaces:
        versions.setdefault(rank(interface.version), interface.version)
    origin.entries(list(versions), "protocolVersion", MAX_VERSIONS)
    transports = list(dict.fromkeys(interface.transport for interface in interfaces))
    paired = {(rank(interface.version), interface.transport) for interface in interfaces}
    reachable = dict.fromkeys((versions[rank(i.version)], i.transport, i.url) for i in interfaces)
    return {
        "protocols": [{"name": "a2a", "versions": list(versions.values())}],
        "options": {"transport": transports},
        "constraints": [
            {"conflict": [f"protocol:a2a=={version}", f"option:transport={transport}"]}
            for place, version in versions.items()
            for transport in transports
            if (place, transport) not in paired
        ],
        "endpoints": [
            {"url": url, "protocol": "a2a", "version": version, "options": {"transport": transport}}
            for version, transport, url in reachable
            if url
        ],
    }


def _interfaces(card: dict[str, Any], origin: Origin) -> Iterator[_Interface]:
    for declared in _declarations(card, origin):
        transport = _transport(declared.transport, origin)
        if transport is None:
            continue
        url = _url(declared.url, origin)
        for version in declared.versions or [_assumed_version(card, origin)]:
            yield _Interface(version, transport, url)
            # From 0.3 on, peers compare major and minor alone.
            release, final, _ = rank(version)
            if final and len(release) > 2 and release >= (0, 3):
                yield _Interface(f"{release[0]}.{release[1]}", transport, url)


def _declarations(card: dict[str, Any], origin: Origin) -> list[_Declared]:
    versions = _versions(card, origin)
    listed = _listed(card, "supportedInterfaces", versions, origin)
    listed += _listed(card, "interfaces", versions, origin)
    additional = _listed(card, "additionalInterfaces", versions, origin)
    transport = card.get("preferredTransport") or spelled(
        first_of(card, "protocolBinding", "transport")
    )
    top = _Declared(card.get("url", card.get("endpoint")), transport, versions)
    return [*listed, *([top] if _adds_to(listed, top) else []), *additional]


def _adds_to(listed: list[_Declared], top: _Declared) -> bool:
    """Whether the top level says more than the list. Where it does not, its gaps need no guess."""
    alike = [entry for entry in listed if entry.url == top.url or not top.url]
    if top.url and top.transport and top.versions:
        return True
    covered = {rank(version) for entry in alike for version in entry.versions}
    return not alike or not covered.issuperset(map(rank, top.versions))


def _listed(card: dict[str, Any], key: str, versions: list[str], origin: Origin) -> list[_Declared]:
    found = []
    for entry in origin.entries(card.get(key), key, MAX_INTERFACES):
        stated = members({"url": entry} if isinstance(entry, str) else entry, origin)
        url = first_of(stated, "url", "baseUrl", "endpoint")
        transport = first_of(stated, "protocolBinding", "transport", "type", "protocol")
        if not (transport or _ADDRESS.fullmatch(spelled(url))):
            origin.warn(f"an entry of {key} is left out: it has no URL and no transport")
            continue
        if stated.get("tenant"):
            origin.warn(f"the tenant {quoted(stated['tenant'])} is no part of its endpoint")
        found.append(_Declared(url, transport, _versions(stated, origin) or versions))
    return found


def _versions(stated: dict[str, Any], origin: Origin) -> list[str]:
    found = []
    for key in ("protocolVersion", "protocolVersions"):
        for value in origin.entries(stated.get(key), key, MAX_VERSIONS):
            version = re.sub(r"(?i)^a2a[ /_-]?", "", spelled(value).strip())
            if _is_a2a_version(version):
                found.append(version)
            elif loose := re.fullmatch(
                r"[v^~>=\s]*(\d\d?(?:\.\d\d?)?)(?:\.[x*]|\+|\.\d+|\s.*)*", version[:64]
            ):
                origin.warn(f"{key} {quoted(value)} is no exact version; assuming {loose[1]}")
                found.append(loose[1])
            elif value != "":
                origin.warn(f"{key} {quoted(value)} is left out: it is no version of A2A")
    return found


def _is_a2a_version(version: str) -> bool:
    try:
        # A date, such as an MCP revision, would pass every floor.
        return rank(version).release < (100,)
    except ValueError:
        return False


def _assumed_version(card: dict[str, Any], origin: Origin) -> str:
    if "schemes" in members(card.get("authentication"), origin) and not _SINCE_0_2 & card.keys():
        origin.warn("states no protocolVersion; assuming 0.1, as it has that version's shape")
        return "0.1"
    origin.warn("states no protocolVersion for an interface; assuming 0.3")
    return "0.3"


def _transport(stated: object, origin: Origin) -> str | None:
    if stated in (None, ""):
        origin.warn(f"states no transport for an interface; assuming {_JSONRPC}")
        return _JSONRPC
    name = spelled(stated).strip()
    if standard := _BINDINGS.get(re.sub(r"[\s._+/-]", "", name.lower())):
        return standard
    if name.lower() == NONE or name.startswith("=") or not origin.names([name], "transport"):
        origin.warn(f"the interface with the transport {quoted(stated)} is left out")
        return None
    origin.warn(f"the transport {quoted(name)} is no standard A2A binding; it is kept as written")
    return name


def _url(stated: object, origin: Origin) -> str | None:
    url = spelled(stated).strip()
    if not url:
        origin.warn("an interface has no URL, and so no endpoint")
    elif re.match(r"[^/]*//[^/?#]*@", url):
        origin.warn("a URL with credentials in it gives no endpoint")
    elif _PLACEHOLDER.search(url) or not _ADDRESS.fullmatch(url):
        origin.warn(f"the URL {quoted(url)} is a placeholder or incomplete, and gives no endpoint")
    elif origin.names([url], "URL", str):
        return url
    return None
