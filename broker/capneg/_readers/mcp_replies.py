"""What an MCP server says of itself, in saved or live replies, as the fields of a descriptor."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Final

import rfc8785

from capneg._readers.foreign import Origin, camel_case, quoted, truth
from capneg._readers.formats import is_catalogue, is_revision
from capneg_schemas.documents import Tool
from capneg_schemas.encoding import digest

HANDSHAKE_REVISIONS: Final = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
STATELESS_REVISION: Final = "2026-07-28"
OLDEST_REVISION: Final = HANDSHAKE_REVISIONS[-1]
META: Final = "io.modelcontextprotocol/"
MAX_REVISIONS: Final = 32
MAX_CAPABILITIES: Final = 512

_GROUPS: Final = {"extensions": "extension", "experimental": "experimental"}

MAX_TOOLS: Final = 10_000

_METHODS: Final = ("server/discover", "initialize", "tools/list")
_GREETING: Final = {"protocolVersion", "supportedVersions", "capabilities"}
_OF_A_CLIENT: Final = {"method", "clientInfo", "client_info"}
_IS_REPLY: Final = "is a reply"

# JSON Schema's keywords, by what their values hold.
_SETS: Final = ("required", "type", "enum")
_SETS_OF_SCHEMAS: Final = ("allOf", "anyOf", "oneOf")
_SCHEMAS: Final = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_SCHEMAS_OR_SETS_BY_NAME: Final = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)


@dataclass
class ServerDescription:
    origin: Origin
    tools: list[Any] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    features: dict[str, list[str]] = field(default_factory=dict)
    """What it offers under each revision that it speaks."""
    listings: dict[str, list[Any]] = field(default_factory=dict)
    """A live server's tools, under each revision that they were asked for in."""

    def greeted(self, result: dict[str, Any], revisions: list[Any]) -> None:
        """Take in the result of `initialize` or `server/discover`, which holds for `revisions`."""
        self.identified(result)
        features = self.origin.names(self._few(features_of(result)), "feature")
        for revision in self.origin.entries(revisions, "supportedVersions", MAX_REVISIONS):
            if not is_revision(revision):
                self.origin.warn(f"{quoted(revision)} is left out: it is no revision of MCP")
                continue
            if revision not in (STATELESS_REVISION, *HANDSHAKE_REVISIONS):
                self.origin.warn(f"the revision {revision} is not one that capneg knows")
            self.features.setdefault(revision, features)
        self.origin.entries(list(self.features), "protocolVersion", MAX_REVISIONS)
        if not self.features:
            self._assume_oldest(features)

    def identified(self, result: dict[str, Any]) -> None:
        """What it first says of itself counts. A server may give each revision another name."""
        self.info = _server_info(result) | self.info

    def descriptor_fields(self) -> dict[str, Any]:
        if not self.features:
            self._assume_oldest([])
        tools = named_tools(self.tools, self.origin)
        digests = {name: tool_digest(definition) for name, definition in tools.items()}
        offered = set(self._few({name for names in self.features.values() for name in names}))
        return {
            "agent": self.info.get("name"),
            "version": self.origin.own_version(self.info.get("version")),
            "protocols": [{"name": "mcp", "versions": sorted(self.features, reverse=True)}],
            "features": sorted(offered),
            "constraints": [
                {"conflict": [f"protocol:mcp=={revision}", f"feature:{name}"]}
                for revision, names in sorted(self.features.items())
                for name in sorted(offered.difference(names))
            ],
            "tools": list(digests),
            "tool_digests": digests,
        }

    def _few(self, features: Iterable[str]) -> list[str]:
        return self.origin.entries(list(features), "capabilities", MAX_CAPABILITIES)

    def _assume_oldest(self, features: list[str]) -> None:
        # Any later guess could pass a policy's floor that the server does not meet.
        self.origin.warn(f"states no protocol version; assuming the oldest, {OLDEST_REVISION}")
        self.features[OLDEST_REVISION] = features


def _server_info(result: dict[str, Any]) -> dict[str, Any]:
    meta = result.get("_meta")
    info = meta.get(f"{META}serverInfo") if isinstance(meta, dict) else None
    info = info or result.get("serverInfo")
    return info if isinstance(info, dict) else {}


def features_of(result: dict[str, Any]) -> Iterator[str]:
    for name, details in _switched_on(result.get("capabilities")).items():
        if name in _GROUPS:
            yield from (f"{_GROUPS[name]}:{member}" for member in _switched_on(details))
        else:
            yield name
            yield from (f"{name}.{camel_case(flag)}" for flag in _switched_on(details))


def _switched_on(flags: object) -> dict[str, Any]:
    """In MCP an object, even an empty one, means yes."""
    if isinstance(flags, list):
        return {name: True for name in flags if isinstance(name, str)}
    pairs = flags.items() if isinstance(flags, dict) else ()
    return {name: value for name, value in pairs if isinstance(value, dict) or truth(value)}


def describe_error(error: object) -> str:
    details = error if isinstance(error, dict) else {"message": error}
    return f"error {quoted(details.get('code'))}: {quoted(details.get('message'))}"


def tool_digest(definition: Mapping[str, Any]) -> str:
    """The digest of a whole definition in its RFC 8785 form, so that layout and order do not count.

    That form has no integer past 2^53 and no lone surrogate. A definition with one is written with
    sorted keys and no spaces instead, and nothing is rounded: every change still shows.
    """
    try:
        return digest(rfc8785.dumps(definition))
    except (rfc8785.CanonicalizationError, UnicodeError):
        text = json.dumps(definition, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        return digest(text.encode(errors="backslashreplace"))


def order_free_digest(definition: Mapping[str, Any]) -> str:
    """The same for definitions that differ only where JSON Schema gives order no meaning."""
    schemas = {
        # A reference such as `#/anyOf/0` gives the alternatives' order a meaning.
        key: _in_order(definition[key], is_indexed="Of/" in json.dumps(definition[key]))
        for key in ("inputSchema", "outputSchema")
        if key in definition
    }
    return tool_digest({**definition, **schemas})


def _in_order(schema: Any, *, is_indexed: bool) -> Any:
    def inner(value: Any) -> Any:
        if isinstance(value, list):
            return [_in_order(each, is_indexed=is_indexed) for each in value]
        return _in_order(value, is_indexed=is_indexed)

    if not isinstance(schema, dict):
        return schema
    ordered = dict(schema)
    # Such keys as `enumNames` label the choices by their places.
    is_labelled = any("enum" in key.lower() for key in schema if key != "enum")
    for key, value in schema.items():
        if key in _SETS and not (key == "enum" and is_labelled):
            ordered[key] = _sorted(value)
        elif key in _SETS_OF_SCHEMAS:
            ordered[key] = inner(value) if is_indexed else _sorted(inner(value))
        elif key in _SCHEMAS:
            ordered[key] = inner(value)
        elif key in _SCHEMAS_OR_SETS_BY_NAME and isinstance(value, dict):
            ordered[key] = {name: _sorted(inner(each)) for name, each in value.items()}
    return ordered


def _sorted(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return sorted(value, key=lambda each: json.dumps(each, sort_keys=True))


def named_tools(definitions: list[Any], origin: Origin) -> dict[str, dict[str, Any]]:
    """In the server's order, those that a grant can name. Each other is left out with a warning."""
    tools: dict[str, dict[str, Any]] = {}
    ambiguous = set()
    for definition in origin.entries(definitions, "tools", MAX_TOOLS):
        name = definition.get("name") if isinstance(definition, dict) else None
        if not isinstance(name, str):
            origin.warn("an entry of tools is left out: it is no definition with a name")
            continue
        first = tools.setdefault(name, definition)
        if first is not definition and order_free_digest(first) != order_free_digest(definition):
            origin.warn(f"the tool {quoted(name)} is left out: it has two different definitions")
            ambiguous.add(name)
    names = origin.names((name for name in tools if name not in ambiguous), "tool", Tool)
    return {name: tools[name] for name in names}


def describe_saved(data: object, origin: Origin) -> ServerDescription:
    server = ServerDescription(origin)
    failures: list[str] = []
    results = list(_results(data, failures))
    greetings = [result for result in results if _GREETING & result.keys()]
    pages = _last_listing([result for result in results if "tools" in result], origin)
    if not (greetings or pages):
        found = f"holds only the {failures[0]}, and " if failures else "has "
        raise origin.error(f"{found}no result of initialize, server/discover or tools/list")
    named = (_server_info(result).get("name") for result in (*greetings, *pages))
    if len(names := list(dict.fromkeys(map(quoted, filter(None, named))))) > 1:
        raise origin.error(f"has the replies of two servers, {names[0]} and {names[1]}")
    for failure in failures:
        origin.warn(f"a reply is left out, as it is the {failure}")
    # Those that state a revision come first, so that none is assumed while one is known.
    for result in sorted(greetings, key=lambda result: not _revisions(result)):
        server.greeted(result, _revisions(result))
    for page in pages:
        server.identified(page)
        if not isinstance(page["tools"], list | None):
            raise origin.error("is not a list of definitions", "tools")
        server.tools += page["tools"] or []
    if not server.tools:
        origin.warn("lists no tools" if pages else "has no result of tools/list, and so no tools")
    if pages and pages[-1].get("nextCursor") is not None:
        origin.warn("is incomplete: its last page of tools has a nextCursor, so more pages follow")
    if not server.info:
        # A catalogue may name its server beside the tools or the capabilities.
        server.info = (pages or greetings)[0]
    return server


def _last_listing(pages: list[dict[str, Any]], origin: Origin) -> list[dict[str, Any]]:
    """In a log, a reply that follows a last page starts the list anew."""
    names = dict.fromkeys(page["name"] for page in pages if isinstance(page.get("name"), str))
    if len(names) > 1:
        first, second, *_ = map(quoted, names)
        raise origin.error(f"has the tools of two servers, {first} and {second}")
    start = 0
    for index, (page, following) in enumerate(pairwise(pages), start=1):
        if _IS_REPLY in page and _IS_REPLY in following and page.get("nextCursor") is None:
            origin.warn("lists its tools more than once; only the last list is used")
            start = index
    return pages[start:]


def _revisions(result: dict[str, Any]) -> list[Any]:
    stated = result.get("supportedVersions") or result.get("protocolVersion") or []
    return stated if isinstance(stated, list) else [stated]


def _results(data: object, failures: list[str]) -> Iterator[dict[str, Any]]:
    if isinstance(data, list):
        if is_catalogue(data):
            yield {"tools": data}
        else:
            for entry in data:
                yield from _results(entry, failures)
    elif isinstance(data, dict):
        yield from _results_in_object(data, failures)


def _results_in_object(data: dict[str, Any], failures: list[str]) -> Iterator[dict[str, Any]]:
    if methods := [method for method in _METHODS if method in data]:
        for method in methods:
            yield from _results(data[method], failures)
        if "tools" in data and "tools/list" not in data:
            tools = data["tools"]
            yield from _results(tools if isinstance(tools, dict) else {"tools": tools}, failures)
    elif data.get("error") is not None:
        failures.append(describe_error(data["error"]))
    elif "result" in data:
        yield from (result | {_IS_REPLY: True} for result in _results(data["result"], failures))
    elif "name" in data and "tools" not in data and is_catalogue([data]):
        yield {"tools": [data]}
    elif not _OF_A_CLIENT & data.keys():
        yield {camel_case(key): value for key, value in data.items()}
