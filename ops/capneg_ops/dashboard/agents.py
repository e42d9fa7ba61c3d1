"""The enrolled agents, read again only after a change."""

import asyncio
from collections.abc import Sequence
from typing import Any, Final

from capneg_ops.agents import list_agents
from capneg_ops.control import Control
from capneg_workers.log import Log
from capneg_workers.store import AGENTS, CONFIG, ROSTERS, stream_of

PAGE: Final = 100


class Agents:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._logs = [Log(control.store, stream_of(name)) for name in (AGENTS, ROSTERS, CONFIG)]
        self._revisions: list[int] = []
        self._agents: list[dict[str, Any]] = []
        self._turn = asyncio.Lock()

    async def page(self, words: Sequence[str], offset: int) -> dict[str, Any]:
        async with self._turn:
            revisions = [await log.last_sequence() for log in self._logs]
            if revisions != self._revisions:
                self._agents, self._revisions = await list_agents(self._control), revisions
        found = [agent for agent in self._agents if _fits(agent, words)]
        offset = min(offset, max(0, len(found) - 1) // PAGE * PAGE)
        return {
            "rows": found[offset : offset + PAGE],
            "offset": offset,
            "page": PAGE,
            "found": len(found),
            "total": len(self._agents),
        }


def _fits(agent: dict[str, Any], words: Sequence[str]) -> bool:
    labels = (f"{key}={value}" for key, value in agent["labels"].items())
    text = "\n".join((agent["name"], agent["state"], *labels)).casefold()
    return all(word in text for word in words)
