"""What a search means, and how a log is read for one: by subject, newest first."""

import asyncio
import re
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from typing import Final, NamedTuple

from capneg_schemas.documents import is_agent_name
from capneg_schemas.instances import INSTANCE_ID
from capneg_schemas.wire import ID
from capneg_workers import Log, Registry, StreamEntry

_AT_ONCE: Final = 64
_GROWTH: Final = 4


class Search(NamedTuple):
    """A row fits if all the `agents` are among its parties, and all the `words` in its text."""

    words: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()

    @classmethod
    async def of(cls, text: str, registry: Registry) -> "Search":
        """An enrolled agent's name means that agent, and not all whose names contain it.

        An instance's address, `AGENT~ID`, is the two words.
        """
        given = dict.fromkeys(re.sub(f"~(?={INSTANCE_ID})", " ", text.casefold()).split())
        names = list(filter(is_agent_name, given))
        enrolments = await asyncio.gather(*map(registry.enrolment, names))
        agents = tuple(each.name for each in enrolments if each)
        return cls(tuple(word for word in given if word not in agents), agents)

    @property
    def id(self) -> str | None:
        return next((word for word in self.words if re.fullmatch(ID, word)), None)

    def fits(self, parties: Collection[str | None], *texts: str) -> bool:
        """The texts are in folded case."""
        return all(agent in parties for agent in self.agents) and all(
            any(word in text for text in texts) for word in self.words
        )


async def newest_on(
    log: Log, subjects: Sequence[str], positions: range
) -> AsyncGenerator[StreamEntry, None]:
    """The entries on those subjects, newest first, however many others lie between them.

    JetStream finds a subject only forwards, so this steps back in ever longer stretches.
    """
    width = _AT_ONCE
    while positions:
        stretch, positions = positions[-width:], positions[:-width]
        async with aclosing(_reversed(log, subjects, stretch)) as entries:
            async for entry in entries:
                yield entry
        width *= _GROWTH


async def _reversed(
    log: Log, subjects: Sequence[str], stretch: range
) -> AsyncGenerator[StreamEntry, None]:
    page = await log.page(subjects, stretch.start - 1, _AT_ONCE)
    rest = range(page.end + 1, stretch.stop) if page.horizon is not None else range(0)
    # In halves, so that a crowded stretch is not read whole before its newest entry is known.
    for half in filter(None, (rest[len(rest) // 2 :], rest[: len(rest) // 2])):
        async with aclosing(_reversed(log, subjects, half)) as entries:
            async for entry in entries:
                yield entry
    for entry in reversed(page.entries):
        if entry.sequence in stretch:
            yield entry
