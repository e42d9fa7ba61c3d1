"""What each of Claude Code's tools needs of a grant.

A tool has one name in a grant and no alias, so that a policy which denies that name denies it.
The tools, their arguments and their habits are those of Claude Code 2.1.358.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from capneg._hook.authority import Authority
from capneg._hook.call import ToolCall
from capneg._hook.files import ProjectFiles
from capneg._hook.settings import Settings
from capneg._paths import Schema, text_on_disk, with_free_text
from capneg_schemas.documents import applies_to
from capneg_schemas.errors import Denied

OWN_SKILL: Final = "capneg:within-a-grant"

# These reach nothing but the conversation and its tasks, and a session needs some of them.
BOOKKEEPING: Final = frozenset(
    (
        *("AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "StructuredOutput"),
        *("SubagentHandback", "TaskCreate", "TaskGet", "TaskList", "TaskUpdate"),
        *("TodoWrite", "ToolSearch"),
        *("BashOutput", "KillShell", "TaskOutput", "TaskStop"),
    )
)
# These take text, but name no file with it.
_FILELESS: Final = ("CronDelete", "CronList", "ListMcpResourcesTool", "SendMessage")
_OTHERS: Final = ("CronCreate", "EnterWorktree", "ExitWorktree", "LSP", "ReadMcpResourceTool")
_DELEGATING: Final = ("Agent", "Task")
_DEFAULT_SUBAGENT: Final = "general-purpose"
_GIT: Final = re.compile(r"(?:(?<![\w./-])|bin/)git(?![\w./-])", re.IGNORECASE)


class _Tool(NamedTuple):
    name: str
    argument: str = ""
    check: Callable[[ToolCall, str, ProjectFiles], None] | None = None


def _read(call: ToolCall, argument: str, files: ProjectFiles) -> None:
    path = call.text(argument)
    files.check(path, "read")
    # For a screenshot that is missing, Claude Code tries the other space that macOS may have used.
    other = re.sub(r"[ \u202f](?=[AP]M\.png\Z)", lambda at: " \u202f".replace(at[0], ""), path)
    if other != path and os.path.lexists(files.place(other)):
        files.check(other, "read")


def _write(call: ToolCall, argument: str, files: ProjectFiles) -> None:
    content = call.arguments.get("content")
    files.check_write(call.text(argument), lambda: content if isinstance(content, str) else None)


def _edit(call: ToolCall, argument: str, files: ProjectFiles) -> None:
    path = call.text(argument)
    # Whether an edit matches, and what it prints, tell what the file holds.
    files.check(path, "write")
    files.check(path, "read")
    place = files.place(path)
    files.check_content(place, lambda: _edited(call, text_on_disk(os.path.normpath(place)) or ""))


def _edited(call: ToolCall, text: str) -> str | None:
    """Each text that the edit may leave, one after another. None if that cannot be told."""
    old, new = map(call.arguments.get, ("old_string", "new_string"))
    if not (call.tool == "Edit" and isinstance(old, str) and isinstance(new, str) and old in text):
        return None
    if not old:
        return new
    # Claude Code may trim the new text, and take the line's end with what it deletes.
    trimmed = re.sub(r"[^\S\n]+$", "", new, flags=re.MULTILINE)
    edits = {(old, new), (old, trimmed), (old if trimmed else f"{old}\n", trimmed)}
    return "\n".join(text.replace(*edit) for edit in edits)


def _grep(call: ToolCall, argument: str, files: ProjectFiles) -> None:
    from capneg._hook.ripgrep import Grep

    reach = Grep(call.text("glob", ""), call.text("type", ""), files.cwd)
    files.checker.check_search(files.place(call.text(argument, files.cwd or ".")), reach)


def _glob(call: ToolCall, argument: str, files: ProjectFiles) -> None:
    from capneg._hook.ripgrep import Glob

    pattern, folder = call.text("pattern"), call.text(argument, files.cwd or ".")
    if ".." in pattern.split("/") or pattern.startswith("~/") or pattern != pattern.strip():
        problem = "a pattern cannot have '..', '~/' or a space at either end: give `path`"
        raise Denied(problem, code="bad_path")
    fixed = _before_wildcard(pattern)
    if pattern.startswith("/"):
        folder, pattern = glob_start(pattern)
        files = files.for_tool(folder, call.session)
    elif "/" in fixed and not fixed.startswith("!"):
        files.check(f"{files.place(folder)}/{fixed.rpartition('/')[0]}", "read")
    files.checker.check_search(files.place(folder), Glob(pattern, files.cwd))


def glob_start(pattern: str) -> tuple[str, str]:
    """Given an absolute pattern, Glob searches the last folder before a wildcard, for the rest."""
    if (fixed := _before_wildcard(pattern)) == pattern:
        fixed = pattern = pattern.rstrip("/")
    cut = fixed.rfind("/")
    return fixed[:cut] or "/", pattern[cut + 1 :]


def _before_wildcard(pattern: str) -> str:
    return re.split(r"[*?\[{]", pattern)[0]


def _fetch(call: ToolCall, argument: str, files: ProjectFiles) -> None:
    if not re.match("https?://", call.text("url"), re.IGNORECASE):
        raise Denied("only an http or https URL can be fetched", code="not_granted")


_TOOLS: Final = {
    "Read": _Tool("read_file", "file_path", _read),
    "Write": _Tool("write_file", "file_path", _write),
    "Edit": _Tool("write_file", "file_path", _edit),
    "MultiEdit": _Tool("write_file", "file_path", _edit),
    "NotebookEdit": _Tool("write_file", "notebook_path", _edit),
    "Glob": _Tool("glob", "path", _glob),
    "Grep": _Tool("grep", "path", _grep),
    "WebFetch": _Tool("web_fetch", check=_fetch),
    "WebSearch": _Tool("web_search"),
    **dict.fromkeys(("Bash", "Monitor", "PowerShell"), _Tool("bash")),
    **{name: _Tool(name) for name in _FILELESS},
    **dict.fromkeys(_DELEGATING, _Tool("agent", "subagent_type")),
}


def name_of(call: ToolCall, authorities: Iterable[Authority] = ()) -> str:
    """In a grant. What is stated for `bash:git` holds for git under plain `bash` too."""
    if delegate := delegate_of(call):
        return f"agent:{delegate}"
    name = _TOOLS.get(call.tool, _Tool(call.tool)).name
    if name == "bash":
        unquoted = re.sub(r"""\\\n|['"\\]""", "", str(call.arguments.get("command")))
        if _GIT.search(unquoted) or any("bash" not in each.tools for each in authorities):
            return "bash:git"
    return name


def own_names() -> dict[str, str]:
    """Each of Claude Code's tools that the hook knows, with its name in a grant."""
    return {own: tool.name for own, tool in _TOOLS.items()} | {name: name for name in _OTHERS}


def renamed_as(name: str) -> list[str]:
    """Claude Code's tools that have this name in a grant."""
    return [own for own, tool in _TOOLS.items() if tool.name == name]


def check_tool(
    call: ToolCall, name: str, authority: Authority, files: ProjectFiles, settings: Settings
) -> str | None:
    """Raises `Denied`. Returns why the user must decide, for a call that cannot be checked."""
    if call.tool in BOOKKEEPING:
        return None
    if call.tool == "Skill":
        skill = call.text("skill")
        if skill != OWN_SKILL and skill not in authority.skills:
            raise Denied(f"the grant does not cover skill {skill[:200]!r}", code="not_granted")
    elif delegate := delegate_of(call):
        _require(authority, f"agent:{delegate}")
        if call.arguments.get("isolation") is not None:
            problem = "an isolated subagent works on a copy, which the scope does not protect"
            raise Denied(problem, code="not_granted")
    elif name in ("bash", "bash:git") and call.tool in _TOOLS:
        return _check_shell(call, name, authority, files)
    else:
        return _check_by_name(call, authority, files, settings)
    return None


def _check_by_name(
    call: ToolCall, authority: Authority, files: ProjectFiles, settings: Settings
) -> str | None:
    tool = _TOOLS.get(call.tool, _Tool(call.tool))
    if ":" in tool.name:
        raise Denied(f"{call.tool[:200]!r} is not the name of a tool", code="not_granted")
    _require(authority, tool.name)
    if tool.check:
        path = call.arguments.get(tool.argument)
        own = files.for_tool(path, call.session) if path and isinstance(path, str) else files
        tool.check(call, tool.argument, own)
    elif call.tool.startswith("mcp__") or call.tool == "ReadMcpResourceTool":
        from capneg._hook.mcp import check_mcp_resource, check_mcp_tool

        check = check_mcp_tool if call.tool.startswith("mcp__") else check_mcp_resource
        if not check(call, files, settings, is_restricted=authority.scope.is_restricted):
            return _question(call, authority)
    elif call.tool not in _TOOLS and any(with_free_text(call.arguments, Schema(None))):
        return _question(call, authority)
    return None


def _check_shell(
    call: ToolCall, name: str, authority: Authority, files: ProjectFiles
) -> str | None:
    """Beside plain `bash`, `bash:git` spares the user a question about what can be checked."""
    if call.tool == "Bash" and "bash:git" in authority.tools:
        from capneg._hook.git import check_git

        try:
            check_git(call.text("command"), files, call.session)
        except Denied:
            if "bash" not in authority.tools:
                raise
        else:
            return None
    _require(authority, "bash")
    question = _question(call, authority)
    if authority.agreed and authority.agreed.arguments:
        from capneg._hook.commands import check_named

        return check_named(call, name, authority, files, question)
    return question


def _question(call: ToolCall, authority: Authority) -> str | None:
    if not authority.scope.is_restricted:
        return None
    return (
        f"the grant restricts paths, and which files this {call.tool[:80]} call touches cannot be "
        "checked. Allow it only if it stays within them."
    )


def delegate_of(call: ToolCall) -> str | None:
    """The type of the subagent that the call would start."""
    return call.text("subagent_type", _DEFAULT_SUBAGENT) if call.tool in _DELEGATING else None


def summary_of(call: ToolCall) -> dict[str, str]:
    """For the audit. Commands, URLs and contents are left out, as they may hold secrets."""
    tool = _TOOLS.get(call.tool, _Tool(call.tool))
    used = {"tool": tool.name}
    if tool.argument and isinstance(value := call.arguments.get(tool.argument), str):
        used[{"write_file": "write", "agent": "subagent"}.get(tool.name, "read")] = value
        if tool.check is _edit:
            used["read"] = value
    return used


def _require(authority: Authority, tool: str) -> None:
    if not authority.has_tool(tool):
        patterns = (each for each in authority.patterns if not applies_to(each, tool))
        granted = ", ".join(sorted({*authority.tools, *patterns}))[:500] or "none"
        problem = f"the grant does not cover tool {tool[:200]!r}; its tools are: {granted}"
        labels = (each for each in authority.tools if each.partition(":")[0] == tool)
        if label := next((each for each in labels if each != "bash:git"), None):
            problem += (
                f". The qualifier of {label[:200]!r} opens nothing: the user can grant {tool!r}, "
                "and restrict it with `arguments`"
            )
        raise Denied(problem, code="not_granted")
