"""The files that Claude Code keeps for one session, and has the model read or write.

They are told from the hook's input and the session's transcript, never from a setting.
"""

import json
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from capneg._hook.call import Session
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.scopes import escape

_WORD: Final = re.compile(r"[\w-]{1,200}", re.ASCII)


def with_session_files(scope: AgreedScope, session: Session) -> AgreedScope:
    """A forbid still holds for them. Saved output can be read by its name, and not listed."""
    if not (_WORD.fullmatch(session.id) and session.transcript.startswith("/")):
        return scope
    project = Path(session.transcript).parent
    saved = [
        f"{top}/{session.id}/{rest}"
        for top in _spellings(project)
        # The output file of a subagent is a link to its transcript.
        for rest in ("tool-results/*/**", "subagents/agent-*.jsonl")
    ]
    own = [f"{top}/{escape(project.name)}/{session.id}" for top in _temporary_folders()]
    scratch = [f"{each}/scratchpad/**" for each in own]
    if session.scratchpad.startswith("/") and session.id in Path(session.scratchpad).parts:
        above, name = os.path.split(os.path.normpath(session.scratchpad))
        scratch += [f"{top}/{escape(name)}/**" for top in _spellings(Path(above))]
    tasks = [f"{each}/tasks/*.output" for each in own]
    return AgreedScope(
        _widened(scope.read, saved + tasks + scratch), _widened(scope.write, scratch)
    )


def with_file(scope: AgreedScope, path: str) -> AgreedScope:
    patterns = list(_spellings(Path(path)))
    return AgreedScope(_widened(scope.read, patterns), _widened(scope.write, patterns))


def is_plan(path: str, session: Session, project: str | None) -> bool:
    """Whether it is the plan of this session or of one of its subagents, and no link."""
    plan, above = Path(path), Path(session.transcript).parents
    if plan.parent.name != "plans" or len(above) < 3:
        return False
    homes = [above[2], *([Path(project, ".claude")] if project else [])]
    return (
        plan.parent.parent in homes
        and plan.resolve() == plan.parent.parent.resolve() / "plans" / plan.name
        and (slug := _slug(session.transcript)) is not None
        and re.fullmatch(rf"{slug}(-agent-\w+)?\.md", plan.name, re.ASCII) is not None
    )


def _slug(transcript: str) -> str | None:
    """The name of the plan, which the latest records of the transcript carry."""
    try:
        with (
            Path(transcript).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
        ):
            end = text.rfind(b"\n")
            while (found := text.rfind(b'"slug":', 0, max(end, 0))) >= 0:
                end = text.rfind(b"\n", 0, found)
                # A tool's arguments can have such a key too, further in.
                slug = json.loads(text[end + 1 : text.find(b"\n", found)]).get("slug")
                if isinstance(slug, str) and _WORD.fullmatch(slug):
                    return slug
    except (OSError, ValueError, AttributeError):
        pass
    return None


def _temporary_folders() -> Iterator[str]:
    named = (os.environ.get(name, "") for name in ("CLAUDE_CODE_TMPDIR", "TMPDIR"))
    for folder in {*named, "/tmp"}:
        if folder.startswith("/"):
            yield from (f"{top}/claude-{os.getuid()}" for top in _spellings(Path(folder)))


def _spellings(path: Path) -> set[str]:
    """As patterns. Only the links that lead to this path count, and none beneath it."""
    return {escape(each).rstrip("/") for each in (os.path.normpath(path), os.path.realpath(path))}


def _widened(paths: PathSet, patterns: list[str]) -> PathSet:
    return replace(paths, within=tuple((*each, *patterns) for each in paths.within or [()]))
