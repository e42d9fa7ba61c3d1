"""Hold the tools and resources of MCP servers to the scope, by the maps that the gateways use."""

import os
from pathlib import Path

from capneg._hook.call import ToolCall
from capneg._hook.settings import Settings
from capneg._paths import (
    Files,
    PathMap,
    Schema,
    check_guesses,
    check_paths,
    file_path,
    make_absolute,
    read_path_map,
    relative_paths,
    unmapped,
    unmapped_denial,
    with_other_text,
)
from capneg_schemas.errors import Denied


def check_mcp_tool(
    call: ToolCall, files: Files, settings: Settings, *, is_restricted: bool
) -> bool:
    """Whether it could be checked. With no argument to go by, a tool may still list a folder.

    Claude Code names it `mcp__SERVER__TOOL`, and does not show its schema.
    """
    server, _, tool = call.tool.removeprefix("mcp__").partition("__")
    paths, schema = _map_of(server, settings), Schema(None)
    entry = with_other_text(paths, paths.tools.get(tool), call.arguments, schema) or {}
    entries = paths.tools
    name = next(unmapped(entry, call.arguments, schema), None)
    if name and is_restricted and server not in settings.no_files:
        raise _denial(f"the argument {name[:80]!r} of {call.tool[:200]!r}", server)
    # The hook cannot rewrite a call, so only a folder that the map states will do as a base.
    starts = relative_paths(entry, call.arguments, schema)
    folders = {start: start for start in starts if start.startswith("/")}
    placed = make_absolute(entry, call.arguments, schema, folders, None)
    check_paths(entry, {**call.arguments, **placed}, schema, files, [])
    source = f"{settings.maps}/{server}.yaml"
    check_guesses(tool, entry, call.arguments, files, settings.project or call.cwd, source)
    return tool in entries or server in settings.no_files


def check_mcp_resource(
    call: ToolCall, files: Files, settings: Settings, *, is_restricted: bool
) -> bool:
    server, uri = call.text("server"), call.text("uri")
    if not is_restricted or server in settings.no_files:
        return True
    if file_path(uri) is not None:
        files.check_uri(uri)
    elif not uri.startswith(_map_of(server, settings).resources):
        raise _denial(f"the resource {uri[:200]!r}", server)
    return True


def _map_of(server: str, settings: Settings) -> PathMap:
    if not settings.maps or "/" in server:
        return PathMap()
    path = Path(settings.maps, f"{server}.yaml")
    return read_path_map(path) if os.path.lexists(path) else PathMap()


def _denial(what: str, server: str) -> Denied:
    remedy = (
        f"draft a map with `capneg mcp map` and save it as {server[:80]}.yaml in the folder that "
        f"--maps names, or give --no-files {server[:80]} if that server touches no files"
    )
    return unmapped_denial(what, remedy)
