"""Calls to an MCP server that also runs behind `capneg mcp wrap`.

The gateway has the tool's schema and sees its result, so it judges free text and trees better than
the hook can. What is left for the hook is that its own scope holds too.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

from capneg._hook.call import ToolCall
from capneg._paths import (
    CWD,
    TEXT,
    Entry,
    Files,
    PathMap,
    absolute,
    check_guesses,
    file_path,
    fixed_start,
    path_arguments,
    read_path_map,
    shipped_entries,
)
from capneg._readers import (
    expand_variables,
    load_as,
    parse_json_file,
    read_text,
    wrapper_of,
)
from capneg_schemas.decision import AgreedScope
from capneg_schemas.documents import ACCESSES, Request
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import is_matched

_READ_RESOURCE: Final = "ReadMcpResourceTool"


class _Server(NamedTuple):
    name: str
    entry: Any
    folder: Path
    """Where it is started."""
    source: Path


def check_if_wrapped(call: ToolCall, scope: AgreedScope, files: Files, project: str | None) -> bool:
    """Whether the call goes to a gateway that answers for its free text. Raises `Denied`."""
    servers = (each for each in _servers(project) if _tool_of(call, each.name) is not None)
    # A name may have two underscores itself.
    server = max(servers, key=lambda each: len(each.name), default=None)
    if not (server and (wrapper := wrapper_of(server.entry))) or "--observe" in wrapper.flags:
        return False
    request, paths = (
        value and server.folder / Path(expand_variables(value)).expanduser()
        for value in map(wrapper.value_of, ("--request", "--paths"))
    )
    if not request:
        return False
    theirs = load_as(request, Request, agent="client")
    path_map = read_path_map(paths) if paths else PathMap()
    if call.tool == _READ_RESOURCE and file_path(uri := call.text("uri")) is not None:
        files.check_uri(uri)
    for name, entry in (shipped_entries() | path_map.tools).items():
        if _as_shown(name) == _tool_of(call, server.name):
            with_trees = _keeps_more(scope, theirs)
            try:
                for base in _bases(server, wrapper.command, entry):
                    _check_paths(entry, call.arguments, files, base, with_trees)
            except Denied as error:
                raise _with_lacking_scope(error, scope, theirs) from None
            cwd = str(server.folder)
            check_guesses(name, entry, call.arguments, files, cwd, paths, forbids_only=True)
    read = {*theirs.require.scope.read, *theirs.want.scope.read}
    denies_unmapped = bool(theirs.forbid or (read and "/**" not in read))
    return denies_unmapped or "--no-files" in wrapper.flags or path_map.others == TEXT


def unwrapped_twin(project: Path, name: str, configuration: Path) -> Path | None:
    """The other file whose server of that name Claude Code starts there, with no gateway."""
    winner = next((each for each in _servers(str(project)) if each.name == name), None)
    if winner is None or winner.source.resolve() == configuration.resolve():
        return None
    wrapper = wrapper_of(winner.entry)
    return None if wrapper and "--observe" not in wrapper.flags else winner.source


def _with_lacking_scope(error: Denied, scope: AgreedScope, theirs: Request) -> Denied:
    """The server may be newer than the hook's request, or be one for all projects."""
    lacking = [
        f"{pattern!r} to scope.{access}"
        for access in ACCESSES
        for part in (theirs.require, theirs.want)
        for pattern in getattr(part.scope, access)
        if not all(
            is_matched(patterns, fixed_start(pattern) or "/")
            for patterns in getattr(scope, access).within or [()]
        )
    ]
    if not lacking or "is forbidden" in str(error) or error.code != "not_granted":
        return error
    remedy = (
        "The server's own request allows more than the hook's, which is usually .capneg/hook.yaml: "
        f"the user can add {', '.join(lacking)[:600]} there"
    )
    return Denied(f"{error}. {remedy}", code=error.code)


def _bases(server: _Server, command: list[str], entry: Entry) -> list[str]:
    """Where a relative path may start: at the project, or at a folder that the server is given."""
    if all(each.base or each.relative_to == CWD for each in path_arguments(entry).values()):
        return [str(server.folder)]
    words = (os.path.expanduser(expand_variables(word)) for word in command[1:])  # noqa: PTH111
    places = (os.path.normpath(server.folder / word) for word in (".", *words))
    return list(dict.fromkeys(filter(os.path.isdir, places)))


def _keeps_more(scope: AgreedScope, theirs: Request) -> bool:
    """Whether the hook denies something inside a granted folder that the gateway would not."""
    both = scope.read, scope.write
    granted = (pattern for paths in both for patterns in paths.within for pattern in patterns)
    forbidden = {pattern for paths in both for pattern in paths.except_}
    return not (forbidden <= set(theirs.forbid) and all(p.endswith(("/**", "/")) for p in granted))


def _tool_of(call: ToolCall, server: str) -> str | None:
    """None unless the call is for that server."""
    if call.tool == _READ_RESOURCE:
        return "" if call.text("server") == server else None
    prefix = f"mcp__{_as_shown(server)}__"
    return call.tool.removeprefix(prefix) if call.tool.startswith(prefix) else None


def _as_shown(name: str) -> str:
    """As Claude Code spells it in a tool's name."""
    return re.sub("[^A-Za-z0-9_-]", "_", name)


def _check_paths(
    entry: Entry, given: Mapping[str, Any], files: Files, folder: str, with_trees: bool
) -> None:
    for name, argument in path_arguments(entry).items():
        start = given.get(argument.base or "")
        base = _place(start, folder) if isinstance(start, str) else folder
        for value in given[name] if isinstance(given.get(name), list) else [given.get(name)]:
            if isinstance(value, dict):
                _check_paths(argument.fields, value, files, folder, with_trees)
            if not (value and isinstance(value, str)):
                continue
            place = _place(value, base)
            for access in ACCESSES:
                if extent := getattr(argument, access):
                    is_tree = with_trees and extent not in ("path", "folder")
                    files.checker.check(
                        place,
                        access,
                        tree=is_tree,
                        history=is_tree and (extent == "history" or argument.repository),
                        follows_links=argument.follows_links,
                    )
            # The gateway does not know of the files that the hook's flags name.
            if argument.write and not (argument.repository or argument.staged):
                files.check_unprotected(place, extent=argument.write)


def _place(path: str, base: str) -> str:
    return absolute(os.path.expanduser(path), base)  # noqa: PTH111 - a Path would drop a "."


def _servers(project: str | None) -> Iterator[_Server]:
    """In the order in which Claude Code lets one of the same name win."""
    if not project:
        return
    own = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home(), ".claude.json")
    user = _read(own)
    folders = (Path(project), *Path(project).parents)
    local = ((each, own, user.get("projects", {}).get(str(each), {})) for each in folders)
    shared = ((each, each / ".mcp.json", _read(each / ".mcp.json")) for each in folders)
    for folder, source, settings in (*local, *shared, (folders[0], own, user)):
        for name, entry in (settings.get("mcpServers") or {}).items():
            yield _Server(name, entry, folder, source)


def _read(path: Path) -> Any:
    return parse_json_file(*read_text(path)) if path.is_file() else {}
