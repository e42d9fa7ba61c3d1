"""Hold each tool to the definition that its grant pins."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

import cachetools

from capneg._gateway.permit import Permit
from capneg._readers import MAX_TOOLS, Origin, tool_digest, tool_digests
from capneg._upstream import McpClient, Message
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Denied

_FRESH_SECONDS: Final = 1.0


class ToolCatalogue:
    """The tools of several listings. A server may word one differently for different clients."""

    def __init__(self, listings: Iterable[list[Any]], origin: Origin) -> None:
        self._forms: dict[str, set[str]] = {}
        for listing in listings:
            for name, form in tool_digests(listing, origin).items():
                self._forms.setdefault(name, set()).add(form)
        self.pins = {name: _pin(forms) for name, forms in self._forms.items()}

    def has(self, name: str, form: str) -> bool:
        return form in self._forms.get(name, ())


class ToolPins:
    """Compares the tools that one session's server lists now with those that the grant pins.

    `is_variant(name, pin, digest)` tells whether a pin covers a digest that is not equal to it.
    `on_change` is called when a granted tool is not as pinned.
    """

    def __init__(
        self,
        server: McpClient,
        is_variant: Callable[[str, str, str], bool],
        on_change: Callable[[], None],
    ) -> None:
        self._server = server
        self._is_variant = is_variant
        self._on_change = on_change
        self._listed: dict[str, list[Any]] = {}
        self._fresh_until = 0.0
        self._invalidations = 0
        self._last_called: str | None = None

    def invalidate(self) -> None:
        self._fresh_until = 0
        self._invalidations += 1

    def shown(self, page: list[Any], permit: Permit) -> list[Any]:
        """The tools of one page that the client may see."""
        self.invalidate()
        return [tool for tool in page if permit.observe or self._is_pinned(tool, permit)]

    async def confirm(self, name: str, permit: Permit, params: Message) -> Message:
        """The tool's definition. `params` is what a listing must carry."""
        if name not in permit.agreed.tool_digests:
            raise Denied(f"the grant pins no definition of {name[:200]!r}", code="not_granted")
        # A server need not announce a change, and one tool's call may rewrite another.
        if time.monotonic() > self._fresh_until or name != self._last_called:
            await self.list_all(params)
        self._last_called = name
        found = self._listed.get(name)
        if found and all(self._is_pinned(tool, permit) for tool in found):
            definition: Message = found[0]
            return definition
        self._on_change()
        what = "has changed since it was granted" if found else "is no longer listed by the server"
        raise Denied(f"the tool {name!r} {what}; it needs a new grant", code="tool_changed")

    async def list_all(self, params: Message) -> list[Any]:
        started, invalidations = time.monotonic(), self._invalidations
        tools = await self._server.list_all("tools", params, MAX_TOOLS)
        self._listed = {}
        for tool in tools:
            self._listed.setdefault(_name_of(tool), []).append(tool)
        self._fresh_until = started + _FRESH_SECONDS if invalidations == self._invalidations else 0
        return tools

    def _is_pinned(self, tool: Any, permit: Permit) -> bool:
        name = _name_of(tool)
        pin = permit.agreed.tool_digests.get(name) if name in permit.agreed.tools else None
        if pin is None:
            return False
        if (form := _digest_of(tool)) == pin or self._is_variant(name, pin, form):
            return True
        self._on_change()
        return False


def _text_hash(tool: Message) -> bytes:
    """Of its JSON, since values that are equal in Python, as 1 and true are, may differ there."""
    return hashlib.sha256(json.dumps(tool).encode()).digest()


@cachetools.cached(cachetools.LRUCache(2 * MAX_TOOLS), key=_text_hash)
def _digest_of(tool: Message) -> str:
    return tool_digest(tool)


def _name_of(tool: object) -> str:
    name = tool.get("name") if isinstance(tool, Mapping) else None
    return name if isinstance(name, str) else ""


def _pin(forms: set[str]) -> str:
    return next(iter(forms)) if len(forms) == 1 else digest(encode(sorted(forms)))
