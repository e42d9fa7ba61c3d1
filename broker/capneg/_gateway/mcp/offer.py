"""What a gateway offers for its server, and what it needs in order to enforce that."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final

from msgspec.structs import replace

from capneg._gateway.asking import TRANSPORT
from capneg._gateway.mcp.definitions import Catalogue
from capneg._gateway.mcp.features import CLIENT_FEATURES
from capneg._gateway.mcp.path_maps import PathMap, shipped_map
from capneg._gateway.mcp.revisions import REVISIONS
from capneg._messages import printable
from capneg._readers.files import read_text
from capneg._readers.foreign import Origin
from capneg._readers.mcp.server import Server
from capneg._readers.providers import Reading
from capneg._readers.syntax import parse
from capneg.engine import meet
from capneg_schemas.convert import convert
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput
from capneg_schemas.terms import NONE

_EVERYWHERE: Final = {"read": ["/**"], "write": ["/**"]}
_OVERLAID: Final = (
    *("agent", "ttl", "expires_at", "protocols", "features", "limits"),
    *("constraints", "tools", "scope", "deprecated"),
)

_log = logging.getLogger("capneg")


@dataclass(frozen=True)
class Tailoring:
    """What the user says about the server."""

    name: str | None = None
    overlay: Mapping[str, Any] = field(default_factory=dict)
    paths: PathMap = field(default_factory=dict)


class Offer:
    """`server` tells the revisions and the features, and `listings` the tools."""

    def __init__(
        self,
        server: Server,
        listings: Iterable[list[Any]],
        tailoring: Tailoring,
        transport: str,
        url: str | None = None,
    ) -> None:
        origin = server.origin
        self.catalogue = Catalogue(listings, origin)
        pins = self.catalogue.pins
        self.paths = {**shipped_map(server.info.get("name"), pins), **tailoring.paths}
        spoken = {key: names for key, names in server.features.items() if key in REVISIONS}
        if not spoken:
            raise origin.error("speaks no revision of MCP that capneg knows")
        fields = Server(origin, [], server.info, spoken).descriptor_fields()
        fields |= {
            "options": {TRANSPORT: [transport, NONE]},
            "features": sorted({*fields["features"], *CLIENT_FEATURES}),
            "tools": sorted(pins),
            "tool_digests": dict(sorted(pins.items())),
            "scope": _EVERYWHERE,
            "endpoints": [{"url": url, "protocol": "mcp"}] if url else [],
        }
        name = tailoring.name or tailoring.overlay.get("agent")
        whole = Reading(name).descriptor(fields, origin)
        self.descriptor = _overlaid(whole, tailoring.overlay, origin)

    def is_variant(self, name: str, pin: str, form: str) -> bool:
        return self.catalogue.pins.get(name) == pin and self.catalogue.has(name, form)

    def report_unchecked(self, tools: Collection[str]) -> None:
        if unmapped := sorted(set(tools) - self.paths.keys()):
            names = printable(", ".join(unmapped))
            _log.warning("not path-checked, as no map names them (see --paths): %s", names)

    def report_pitfalls(self, agreed: Agreement, *, is_local: bool) -> None:
        scope = agreed.scope
        if any(map(self.paths.get, agreed.tools)) and not (scope.read.within or scope.write.within):
            _log.warning("no path is granted, so tools that take one are denied: ask for a scope")
        patterns = {
            p for each in (scope.read, scope.write) for p in chain(each.except_, *each.within)
        }
        fixed = {re.sub(r"/[^/]*[*?\[{].*|/$", "", pattern) for pattern in patterns if is_local}
        for folder in sorted(filter(None, fixed)):
            if (real := os.path.realpath(folder)) != folder:
                _log.warning("%s leads to %s by a link: name that in the scope too", folder, real)


def read_overlay(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keys that the file states."""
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
