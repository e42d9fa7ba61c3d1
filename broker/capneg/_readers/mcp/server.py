"""All that is known of one server, from saved replies or from live ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final

from capneg._readers.foreign import Origin, camel_case, quoted, truth
from capneg._readers.formats import is_revision
from capneg._readers.mcp.tools import tool_digests

HANDSHAKE_REVISIONS: Final = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
STATELESS_REVISION: Final = "2026-07-28"
OLDEST_REVISION: Final = HANDSHAKE_REVISIONS[-1]
META: Final = "io.modelcontextprotocol/"
MAX_REVISIONS: Final = 32
MAX_CAPABILITIES: Final = 512

_GROUPS: Final = {"extensions": "extension", "experimental": "experimental"}


@dataclass
class Server:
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
        meta = result.get("_meta")
        info = meta.get(f"{META}serverInfo") if isinstance(meta, dict) else None
        info = info or result.get("serverInfo")
        if not isinstance(info, dict):
            return
        names = self.info.get("name"), info.get("name")
        if all(names) and names[0] != names[1]:
            both = " and ".join(map(quoted, names))
            raise self.origin.error(f"has the replies of two servers, {both}")
        self.info = info | self.info

    def descriptor_fields(self) -> dict[str, Any]:
        if not self.features:
            self._assume_oldest([])
        digests = tool_digests(self.tools, self.origin)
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
