"""What a gateway offers for its server, and what it needs in order to enforce that."""

import hashlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Final, NamedTuple

import cachetools
from msgspec.structs import replace

from capneg._gateway.mcp.protocol import CLIENT_FEATURES, REVISIONS
from capneg._gateway.mcp.rule_maps import ruled_entry
from capneg._gateway.requests import TRANSPORT, refuse_limits, refuse_qualifiers
from capneg._messages import printable
from capneg._paths import (
    TEXT,
    TEXTS,
    PathMap,
    Protected,
    Schema,
    check_fit,
    fixed_start,
    lacks_text,
    path_arguments,
    shipped_map,
)
from capneg._readers import (
    MAX_TOOLS,
    Origin,
    ReadOptions,
    ServerDescription,
    named_tools,
    order_free_digest,
    parse,
    quoted,
    read_text,
    tool_digest,
)
from capneg._tools import Terms, own_schema, refuse_misfits
from capneg._upstream import Message, exact_form
from capneg.engine import meet
from capneg_schemas.arguments import rule_for
from capneg_schemas.decision import Agreement, pin_of
from capneg_schemas.documents import (
    MAX_DOCUMENT_SIZE,
    NONE,
    Arguments,
    Descriptor,
    applies_to,
    convert,
)
from capneg_schemas.errors import InvalidInput

REMEDY: Final = (
    "draft a map with `capneg mcp map` and give it as --paths, "
    "give --no-files if the server touches no files, "
    "or restrict the argument in the overlay (under `wrap`, in the request or the policy)"
)

_EVERYWHERE: Final = {"read": ["/**"], "write": ["/**"]}
_OVERLAID: Final = (
    *("agent", "ttl", "expires_at", "protocols", "features", "limits"),
    *("constraints", "tools", "scope", "deprecated", "arguments", "budgets", "confirm"),
    *("standing", "probes"),
)

_ROOM_FOR_TOOLS: Final = MAX_DOCUMENT_SIZE - (32 << 10)

_log = logging.getLogger("capneg")


class Tool(NamedTuple):
    """One definition of a tool. A server may word a tool differently for different clients."""

    name: str
    definition: Message
    digest: str
    """What stands for it in a pin. That is the digest of the definition, unless an offer says."""
    form: str
    """The same for definitions that differ only in an order that has no meaning."""

    @property
    def size(self) -> int:
        """The most that it adds to a descriptor."""
        return 2 * len(self.name.encode()) + len(self.digest) + 10

    @property
    def shape(self) -> str:
        """The same for definitions that differ only in their descriptions and titles."""
        return _digests(_without_words(self.definition))[1]


def _without_words(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_words, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _without_words(each)
        for key, each in value.items()
        if not (key in ("description", "title") and isinstance(each, str))
    }


Listing = dict[str, Tool]


def usable_tools(entries: list[Any], origin: Origin) -> Listing:
    """An odd entry is left out with a warning, since clients refuse the whole list for one."""
    tools = {}
    for name, definition in named_tools(entries, origin).items():
        if problem := _schema_problem(definition):
            origin.warn(f"the tool {quoted(name)} is left out: {problem}")
        else:
            tools[name] = Tool(name, definition, *_digests(definition))
    return tools


def _schema_problem(definition: Message) -> str | None:
    for key in ("inputSchema", "outputSchema"):
        schema = definition.get(key)
        if schema is None and key == "outputSchema":
            continue
        if not isinstance(schema, dict):
            return f"its {key} is missing, or is no object"
        if not isinstance(schema.get("properties"), dict | None):
            return f"the properties of its {key} are no object"
        if not isinstance(schema.get("required"), list | None):
            return f"what its {key} requires is no list"
    # Some servers state no type for any tool.
    types = definition["inputSchema"].get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        return "its inputSchema does not describe an object"
    return None


def text_hash(value: object) -> bytes:
    return hashlib.sha256(exact_form(value)).digest()


@cachetools.cached(cachetools.LRUCache(2 * MAX_TOOLS), key=text_hash)
def _digests(definition: Message) -> tuple[str, str]:
    return tool_digest(definition), order_free_digest(definition)


@dataclass(frozen=True)
class ServerSettings:
    """What the command line says about the server, and the files that its tools must not touch."""

    protected: Protected
    name: str | None = None
    overlay: Mapping[str, Any] = field(default_factory=dict)
    paths: PathMap = field(default_factory=PathMap)
    paths_source: str = ""
    touches_no_files: bool = False
    overlay_source: str = ""

    @property
    def agent(self) -> str | None:
        """The server's name, unless that is left to the server."""
        return self.name or self.overlay.get("agent")


class ServerOffer:
    """A descriptor and a path map. `server` gives the revisions and the features."""

    def __init__(
        self,
        server: ServerDescription,
        tools: Iterable[Tool],
        settings: ServerSettings,
        transport: str,
        url: str | None = None,
        session_tools: Collection[str] | None = None,
    ) -> None:
        origin = server.origin
        self.settings = settings
        self.tools = _offered(tools, session_tools or (), settings, origin)
        pins = {name: pin_of(each.digest for each in forms) for name, forms in self.tools.items()}
        shipped = shipped_map(server.info.get("name"), pins)
        self.paths = replace(settings.paths, tools=shipped | settings.paths.tools)
        spoken = {key: names for key, names in server.features.items() if key in REVISIONS}
        if not spoken:
            raise origin.error("speaks no revision of MCP that capneg knows")
        fields = ServerDescription(origin, [], server.info, spoken).descriptor_fields()
        fields |= {
            "options": {TRANSPORT: [transport, NONE]},
            "features": sorted({*fields["features"], *CLIENT_FEATURES}),
            "tools": sorted(pins),
            "tool_digests": dict(sorted(pins.items())),
            "scope": _EVERYWHERE,
            "endpoints": [{"url": url, "protocol": "mcp"}] if url else [],
        }
        whole = ReadOptions(settings.agent).descriptor(fields, origin)
        if session_tools is not None:
            marked = tuple(name for name in whole.tools if name in session_tools)
            whole = replace(whole, session_tools=marked)
        self.descriptor = _overlaid(whole, settings.overlay, origin)
        self.served = frozenset(self.descriptor.tools)
        """A grant may have more, from another replica's sessions."""

    def digests_for(self, tool: Tool) -> set[str]:
        """Those that stand for that definition in this offer."""
        return {each.digest for each in self.tools.get(tool.name, ()) if each.form == tool.form}

    @cached_property
    def schemas(self) -> dict[str, object]:
        """Each tool's input schema. Of several definitions, the one with the most arguments."""
        own = {
            name: [own_schema(t.definition) for t in forms] for name, forms in self.tools.items()
        }
        return {
            name: max(each, key=lambda s: len(Schema(s).names or ())) for name, each in own.items()
        }

    def check_overlay(self) -> None:
        """Raise `InvalidInput` if it states what cannot be enforced for these tools."""
        offered, source = self.descriptor, self.settings.overlay_source
        named = self.settings.overlay.get("tools", ())
        refuse_qualifiers(named, offered.tools, offered.tool_digests, source)
        refuse_misfits(offered, self.schemas, source, self.paths.tools)

    def _lacks_text(self, tool: str, schema: Schema, arguments: Arguments) -> bool:
        entry = self.paths.tools.get(tool, {})
        for statement in (each for key, each in arguments.items() if applies_to(key, tool)):
            denied = (n for n in schema.names or () if rule_for(statement, n) in (None, "absent"))
            ruled = ruled_entry(tool, statement, [], schema)
            entry = dict.fromkeys(denied, TEXTS[TEXT]) | ruled | entry
        return lacks_text(entry, schema)

    def report_unmapped(self, tools: Collection[str], arguments: Arguments) -> None:
        unmapped = sorted(
            tool
            for tool in self.tools.keys() & set(tools)
            if any(self._lacks_text(tool, each, arguments) for each in _schemas(self.tools[tool]))
        )
        if unmapped and not self.settings.touches_no_files:
            _log.warning(
                "no map covers the text arguments of these tools, so a grant that restricts paths "
                "denies them: %s. You can %s",
                printable(", ".join(unmapped)),
                REMEDY,
            )

    def report_pitfalls(self, agreed: Agreement, *, is_local: bool) -> None:
        scope = agreed.scope
        within = [*scope.read.within, *scope.write.within]
        if scope.is_restricted:
            self.report_unmapped(agreed.tools, agreed.arguments)
        if not within and any(path_arguments(self.paths.tools.get(t, {})) for t in agreed.tools):
            _log.warning("no path is granted, so tools that take one are denied: ask for a scope")
        fixed = {fixed_start(pattern) for pattern in chain(*within) if is_local}
        for folder in sorted(filter(None, fixed)):
            if (real := os.path.realpath(folder)) != folder:
                _log.warning("%s leads to %s by a link: name that in the scope too", folder, real)


class LiveOffer(ABC):
    """An offer that follows what the server lists in its sessions."""

    offer: ServerOffer
    decides_at_once = False
    """Whether the terms follow a listing before `note` returns."""

    @property
    def documents(self) -> Sequence[Terms]:
        """What whoever runs the gateway has stated about calls, with its patterns."""
        return (self.offer.descriptor,)

    @abstractmethod
    def note(self, holder: str, tools: Listing, *, is_told: bool) -> None:
        """What a session lists now. `is_told` if its client asked, or heard of the change."""

    def is_pending(self, holder: str, tool: Tool, *, is_granted: bool) -> bool:
        """Whether the holder's next grant may pin that definition. `is_granted` is of its name."""
        return False

    def is_new(self, holder: str, tool: Tool) -> bool:
        """Whether that definition is joining the offer, so that no lease can have it yet."""
        return False

    def stand_in(self, tool: Tool) -> Tool | None:
        """The surveyed wording, if the server words the tool anew each time, and nothing more."""
        return None

    def suspect(self) -> None:  # noqa: B027 - only a survey can be out of date
        """A session lacks a tool that is granted."""


def _schemas(forms: Iterable[Tool]) -> list[Schema]:
    return [Schema(own_schema(each.definition)) for each in forms]


def _offered(
    tools: Iterable[Tool], session_tools: Collection[str], settings: ServerSettings, origin: Origin
) -> dict[str, list[Tool]]:
    """By name, less those that the map does not fit or the descriptor has no room for."""
    named: dict[str, list[Tool]] = {}
    room = _ROOM_FOR_TOOLS
    for tool in tools:
        size = tool.size + (len(tool.name.encode()) + 3 if tool.name in session_tools else 0)
        if size > room:
            origin.warn(f"the tool {quoted(tool.name)} is left out: the descriptor is full")
            continue
        room -= size
        named.setdefault(tool.name, []).append(tool)
    for name in sorted(named.keys() & settings.paths.tools.keys()):
        try:
            check_fit(settings.paths.tools, {name: _schemas(named[name])}, settings.paths_source)
        except InvalidInput as misfit:
            origin.warn(f"the tool {quoted(name)} is left out, as its map does not fit: {misfit}")
            del named[name]
    return named


def read_overlay(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Only the keys that the file states, so that the others keep the server's values."""
    text, source = read_text(path)
    data = parse(text, source)
    if isinstance(data, dict) and isinstance(scope := data.get("scope"), dict):
        # One that only forbids leaves the rest on offer.
        data["scope"] = scope if scope.keys() & _EVERYWHERE.keys() else _EVERYWHERE | scope
    named = {"agent": "overlay"} | data if isinstance(data, dict) else data
    overlay = convert(named, Descriptor, source)
    refuse_limits(overlay.limits, source)
    stated = [key for key in data if not key.startswith("x-")]
    # So that the output of `capneg describe` can serve, once it is cut down.
    for key in set(stated) - {*_OVERLAID, "version", "tool_digests", "endpoints"}:
        problem = f"is not for an overlay, which has only {', '.join(_OVERLAID)}"
        raise InvalidInput(problem, source=source, field=key)
    return {key: getattr(overlay, key) for key in stated if key in _OVERLAID}


def _overlaid(whole: Descriptor, overlay: Mapping[str, Any], origin: Origin) -> Descriptor:
    common = meet(whole, replace(whole, **{**overlay, "agent": whole.agent}))
    if common is None:
        raise origin.error("speaks none of the protocols that the overlay lists")
    return replace(common, standing=overlay.get("standing"))
