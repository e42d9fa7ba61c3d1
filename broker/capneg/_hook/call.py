"""A tool call, as Claude Code describes it to a `PreToolUse` hook."""

import json
from collections.abc import Mapping
from typing import Final, NamedTuple

from capneg._readers import unique_keys
from capneg_schemas.errors import InvalidInput

SOURCE: Final = "the hook's input"


class Session(NamedTuple):
    """Each is empty if Claude Code does not say."""

    id: str = ""
    transcript: str = ""
    scratchpad: str = ""


class ToolCall(NamedTuple):
    tool: str
    arguments: Mapping[str, object]
    cwd: str | None
    subagent: str | None
    """The type of the subagent that calls, or None for the main thread."""
    session: Session = Session()

    def text(self, name: str, default: str | None = None) -> str:
        return _text(self.arguments, name, default)


def read_call(text: str) -> ToolCall:
    try:
        event = json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"is not valid JSON: {error}", source=SOURCE) from None
    if not isinstance(event, dict) or event.get("hook_event_name") != "PreToolUse":
        raise InvalidInput("is not a PreToolUse event", source=SOURCE)
    if not isinstance(arguments := event.get("tool_input"), dict):
        raise InvalidInput("expected an object", source=SOURCE, field="tool_input")
    cwd = _text(event, "cwd", "")
    # `agent_type` alone is also sent for a main thread that was started with --agent.
    subagent = None if event.get("agent_id") is None else _text(event, "agent_type", "")
    keys = ("session_id", "transcript_path", "scratchpad_dir")
    session = Session(*(_text(event, key, "") for key in keys))
    tool = _text(event, "tool_name")
    return ToolCall(tool, arguments, cwd if cwd[:1] == "/" else None, subagent, session)


def _text(members: Mapping[str, object], name: str, default: str | None = None) -> str:
    value = members.get(name)
    if value in (None, "") and default is not None:
        return default
    if not (isinstance(value, str) and value):
        raise InvalidInput("expected text", source=SOURCE, field=name)
    return value
