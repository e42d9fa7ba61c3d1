"""Hold each tool to the definition that its grant pins."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from capneg._gateway.jsonrpc import Message
from capneg._gateway.mcp.peer import Peer
from capneg._gateway.permit import Permit
from capneg._readers.foreign import Origin
from capneg._readers.mcp.tools import MAX_TOOLS, tool_digest, tool_digests
from capneg_schemas.canonical import digest, encode
from capneg_schemas.errors import Denied
from capneg_schemas.kept import Kept

_FRESH_SECONDS: Final = 1.0
_DIGESTS: Final = Kept[str, str](
    lambda text: tool_digest(json.loads(text)), lambda text: len(text) + 300, 8 << 20
)
"""By a definition's text, since values equal in Python, as 1 and true are, may differ in JSON."""


class Catalogue:
    """The tools of several listings. A server may word one differently for different clients."""

    def __init__(self, listings: Iterable[list[Any]], origin: Origin) -> None:
        self._forms: dict[str, set[str]] = {}
        for listing in listings:
            for name, form in tool_digests(listing, origin).items():
                self._forms.setdefault(name, set()).add(form)
        self.pins = {name: _pin(forms) for name, forms in self._forms.items()}

    def has(self, name: str, form: str) -> bool:
        return form in self._forms.get(name, ())


class Definitions:
    """What the server of one session says of its tools now.

    `is_variant` tells whether a name's pin stands for a form, where the two are not equal.
    `on_change` is told of a granted tool that is not as pinned.
    """

    def __init__(
        self, peer: Peer, is_variant: Callable[[str, str, str], bool], on_change: Callable[[], None]
    ) -> None:
        self._peer = peer
        self._is_variant = is_variant
        self._on_change = on_change
        self._listed: dict[str, list[Any]] = {}
        self._fresh_until = 0.0
        self._doubts = 0
        self._last_called: str | None = None

    def doubt(self) -> None:
        self._fresh_until = 0
        self._doubts += 1

    def shown(self, page: list[Any], permit: Permit) -> list[Any]:
        """The tools of one page that the client may see."""
        self.doubt()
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
        started, doubts = time.monotonic(), self._doubts
        tools = await self._peer.list_all("tools", params, MAX_TOOLS)
        self._listed = {}
        for tool in tools:
            self._listed.setdefault(_name_of(tool), []).append(tool)
        self._fresh_until = started + _FRESH_SECONDS if doubts == self._doubts else 0
        return tools

    def _is_pinned(self, tool: Any, permit: Permit) -> bool:
        name = _name_of(tool)
        pin = permit.agreed.tool_digests.get(name) if name in permit.agreed.tools else None
        if pin is None:
            return False
        if (form := _DIGESTS[json.dumps(tool)]) == pin or self._is_variant(name, pin, form):
            return True
        self._on_change()
        return False


def _name_of(tool: object) -> str:
    name = tool.get("name") if isinstance(tool, Mapping) else None
    return name if isinstance(name, str) else ""


def _pin(forms: set[str]) -> str:
    return next(iter(forms)) if len(forms) == 1 else digest(encode(sorted(forms)))
