"""What a gateway offers for its server, and what it needs in order to enforce that."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final

from msgspec.structs import replace

from capneg._gateway.mcp.protocol import CLIENT_FEATURES, REVISIONS
from capneg._gateway.mcp.tool_pins import ToolCatalogue
from capneg._gateway.requests import TRANSPORT
from capneg._messages import printable
from capneg._paths import (
    PathMap,
    Protected,
    check_fit,
    fixed_start,
    lacks_text,
    path_arguments,
    schemas_of,
    shipped_map,
)
from capneg._readers import Origin, ReadOptions, ServerDescription, parse, read_text
from capneg.engine import meet
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import NONE, Descriptor, convert
from capneg_schemas.errors import InvalidInput

REMEDY: Final = (
    "draft a map with `capneg mcp map` and give it as --paths, "
    "or give --no-files if the server touches no files"
)

_EVERYWHERE: Final = {"read": ["/**"], "write": ["/**"]}
_OVERLAID: Final = (
    *("agent", "ttl", "expires_at", "protocols", "features", "limits"),
    *("constraints", "tools", "scope", "deprecated"),
)

_log = logging.getLogger("capneg")


@dataclass(frozen=True)
class ServerSettings:
    """What the command line says about the server, and the files that its tools must not touch."""

    protected: Protected
    name: str | None = None
    overlay: Mapping[str, Any] = field(default_factory=dict)
    paths: PathMap = field(default_factory=PathMap)
    paths_source: str = ""
    touches_no_files: bool = False

    @property
    def agent(self) -> str | None:
        """The server's name, unless that is left to the server."""
        return self.name or self.overlay.get("agent")

    def check_fit(self, listings: Iterable[list[Any]]) -> None:
        """Raise `InvalidInput` if the map names an argument that the server's tool lacks."""
        check_fit(self.paths.tools, schemas_of(listings), self.paths_source)


class ServerOffer:
    """A descriptor and a path map. `server` gives revisions and features, `listings` tools."""

    def __init__(
        self,
        server: ServerDescription,
        listings: list[list[Any]],
        settings: ServerSettings,
        transport: str,
        url: str | None = None,
    ) -> None:
        origin = server.origin
        self.settings = settings
        self.catalogue = ToolCatalogue(listings, origin)
        self._listings = listings
        pins = self.catalogue.pins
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
        self.descriptor = _overlaid(whole, settings.overlay, origin)

    def is_variant(self, name: str, pin: str, form: str) -> bool:
        return self.catalogue.pins.get(name) == pin and self.catalogue.has(name, form)

    def report_unmapped(self, tools: Collection[str]) -> None:
        schemas = schemas_of(self._listings)
        unmapped = sorted(
            tool
            for tool in schemas.keys() & set(tools)
            if any(lacks_text(self.paths.tools.get(tool, {}), each) for each in schemas[tool])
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
            self.report_unmapped(agreed.tools)
        if not within and any(path_arguments(self.paths.tools.get(t, {})) for t in agreed.tools):
            _log.warning("no path is granted, so tools that take one are denied: ask for a scope")
        fixed = {fixed_start(pattern) for pattern in chain(*within) if is_local}
        for folder in sorted(filter(None, fixed)):
            if (real := os.path.realpath(folder)) != folder:
                _log.warning("%s leads to %s by a link: name that in the scope too", folder, real)


def read_overlay(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Only the keys that the file states, so that the others keep the server's values."""
    text, source = read_text(path)
    data = parse(text, source)
    if isinstance(data, dict) and isinstance(scope := data.get("scope"), dict):
        # One that only forbids leaves the rest on offer.
        data["scope"] = scope if scope.keys() & _EVERYWHERE.keys() else _EVERYWHERE | scope
    named = {"agent": "overlay"} | data if isinstance(data, dict) else data
    overlay = convert(named, Descriptor, source)
    stated = [key for key in data if not key.startswith("x-")]
    # So that the output of `capneg describe` can serve, once it is cut down.
    for key in set(stated) - {*_OVERLAID, "version", "tool_digests", "endpoints"}:
        problem = f"is not for an overlay, which has only {', '.join(_OVERLAID)}"
        raise InvalidInput(problem, source=source, field=key)
    return {key: getattr(overlay, key) for key in stated if key in (*_OVERLAID, "tool_digests")}


def _overlaid(whole: Descriptor, overlay: Mapping[str, Any], origin: Origin) -> Descriptor:
    common = meet(whole, replace(whole, **{**overlay, "agent": whole.agent}))
    if common is None:
        raise origin.error("speaks none of the protocols that the overlay lists")
    return common
