"""Hold a call to `arguments`, `budgets`, `confirm` and `limits`, in Claude Code's vocabulary."""

import json
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from capneg._hook.authority import PROVIDER, Authority, Document
from capneg._hook.call import ToolCall
from capneg._hook.files import ProjectFiles
from capneg._hook.tools import BOOKKEEPING, glob_start, own_names, renamed_as
from capneg._paths import CallPaths, check_call_with_paths, likely_paths
from capneg_schemas.arguments import ArgumentDenied
from capneg_schemas.calls import PAYLOAD_LIMIT, Dues, counts_calls
from capneg_schemas.decision import Agreement, statements_for
from capneg_schemas.documents import (
    OTHERS,
    Access,
    ArgumentRule,
    Request,
    Rule,
    Statement,
    applies_to,
    matches,
)
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.values import parse_command

_Items = list[tuple[str, str]]
"""What the audit is to show of the call."""

_ARGUMENTS: Final = {
    "agent": "description prompt subagent_type model effort run_in_background name team_name "
    "mode isolation resume max_turns",
    "bash": "command description timeout run_in_background dangerouslyDisableSandbox timeout_ms "
    "persistent ws",
    "glob": "pattern path",
    "grep": "pattern path glob output_mode -A -B -C context -n -i -o type head_limit offset "
    "multiline",
    "read_file": "file_path offset limit pages allow_large",
    "web_fetch": "url prompt offset",
    "web_search": "query allowed_domains blocked_domains",
    "write_file": "file_path content old_string new_string replace_all notebook_path new_source "
    "cell_id cell_type edit_mode",
}
"""Those of all the tools that share the name."""
_PATHS: Final = ("file_path", "notebook_path", "path")
_SYNONYMS: Final = {
    "bash": (("timeout", "timeout_ms"),),
    "write_file": (("file_path", "notebook_path"), ("content", "new_string", "new_source")),
}
_LOCATORS: Final = {
    **dict.fromkeys(("Edit", "MultiEdit"), ("old_string", "replace_all")),
    "NotebookEdit": ("cell_id", "cell_type", "edit_mode"),
}
"""They say where in the file the text goes, which a statement for a sibling cannot foresee."""


def check_terms(
    call: ToolCall, name: str, authority: Authority, files: ProjectFiles, used: _Items
) -> Dues | None:
    """`name` is the call's in a grant. Raises `InvalidInput` for a term that cannot be enforced."""
    for source, document in authority.documents:
        for field, problem in _faults(call, name, document, authority):
            raise InvalidInput(problem, source=source, field=field, code="unenforceable")
    if authority.agreed is None or call.tool in (*BOOKKEEPING, "Skill"):
        return None
    for _, document in authority.documents:
        _check_size(call, document.limits.get(PAYLOAD_LIMIT))
    if not authority.has_tool(name):
        return None
    stem = name.partition(":")[0]
    synonyms = _SYNONYMS.get(stem, ())
    agreed = _for_sibling(authority.agreed, call.tool, name, synonyms)
    allows = partial(_check_path, call, stem in _ARGUMENTS, files, used)
    arguments = _with_synonyms(call, synonyms)
    if call.tool == "Bash" and "bash:git" in authority.tools:
        arguments["command"] = _commands_of(call, name, agreed, files)
    if stem in _ARGUMENTS:
        bases = dict.fromkeys(_PATHS, files.cwd)
        _place_paths(call, arguments, files, _stated_for(agreed, name))
    else:
        bases = dict.fromkeys(likely_paths(arguments, files.project), files.project)
    paths = CallPaths(bases, files.project or "/")
    try:
        return check_call_with_paths(agreed, name, arguments, allows, paths)
    except ArgumentDenied as error:
        same = next((group for group in synonyms if error.argument in group), ())
        if own := next((each for each in same if each in call.arguments), None):
            raise ArgumentDenied(str(error).replace(repr(error.argument), repr(own), 1)) from None
        raise


def _place_paths(
    call: ToolCall, arguments: dict[str, object], files: ProjectFiles, stated: list[Statement]
) -> None:
    """Give each path as the tool takes it: whole, and for Glob where its pattern leads."""
    for key in _PATHS:
        if isinstance(path := arguments.get(key), str) and path and not path.startswith("/"):
            arguments[key] = files.place(path)
    if call.tool != "Glob" or not any("path" in each for each in stated):
        return
    given, pattern = arguments.get("path"), call.text("pattern")
    top = Path(given if isinstance(given, str) and given else files.place("."))
    folder = Path(glob_start(str(top / pattern))[0])
    is_beneath = Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(top))
    if not is_beneath or (not given and pattern.startswith("/")):
        arguments["path"] = str(folder)


def _stated_for(agreed: Agreement, name: str) -> list[Statement]:
    exempt = (rule.unless or {} for rule in agreed.confirm if applies_to(rule.tool, name))
    return [*statements_for(agreed, name), *exempt]


def _commands_of(call: ToolCall, name: str, agreed: Agreement, files: ProjectFiles) -> object:
    """Those of a script that `bash:git` admits, as a list: each of its items must pass a rule."""
    text = call.text("command")
    rules = (each.get("command") for each in _stated_for(agreed, name))
    parts = [part for rule in rules if isinstance(rule, ArgumentRule) for part in rule.parts]
    # These rules are about the text as it is written.
    if not parts or any(part.like or part.one_of or part.max_length is not None for part in parts):
        return text
    try:
        parse_command(text)
    except ValueError:
        from capneg._hook.git import check_git

        try:
            return check_git(text, files, call.session)
        except Denied:
            # The statement would deny it too, and say less of why.
            if name == "bash:git" and any(map(_names_commands, statements_for(agreed, name))):
                raise
    return text


def _check_size(call: ToolCall, most: float | None) -> None:
    if most is not None:
        text = json.dumps(call.arguments, ensure_ascii=False, separators=(",", ":"))
        if (size := len(text.encode(errors="surrogatepass"))) > most:
            problem = f"the arguments have {size} bytes, above the agreed {PAYLOAD_LIMIT} of {most}"
            raise Denied(problem, code="over_limit")


def _check_path(
    call: ToolCall, is_own: bool, files: ProjectFiles, used: _Items, access: Access, path: str
) -> bool:
    """What one of Claude Code's own tools reaches through the path is checked with the tool."""
    if path.startswith("/"):
        used.append((access, path))
    if is_own:
        files.for_tool(path, call.session).check(path, access)
    elif not path.startswith("/"):
        problem = f"the path {path[:200]!r} cannot be checked: give the absolute path"
        raise Denied(problem, code="bad_path")
    elif access == "write":
        files.check_unknown_write(path)
    else:
        files.check(path, access, tree=True)
    return True


def _with_synonyms(call: ToolCall, synonyms: tuple[tuple[str, ...], ...]) -> dict[str, object]:
    """Each value goes under all the names that it has in the tool's siblings."""
    given = dict(call.arguments)
    if call.tool == "Monitor":
        given["run_in_background"] = True
    if call.tool == "MultiEdit" and isinstance(edits := given.pop("edits", None), list):
        for key in ("old_string", "new_string", "replace_all"):
            if values := [each[key] for each in edits if isinstance(each, dict) and key in each]:
                given[key] = values
    for group in synonyms:
        if values := [given[each] for each in group if given.get(each) is not None]:
            given |= dict.fromkeys(group, values if values[1:] else values[0])
    return given


def _for_sibling(
    agreed: Agreement, tool: str, name: str, synonyms: tuple[tuple[str, ...], ...]
) -> Agreement:
    def fitted(statement: Statement) -> Statement:
        named = [group for group in synonyms if not statement.keys().isdisjoint(group)]
        free = [each for group in named for each in group]
        locators = _LOCATORS.get(tool, ())
        if "content" in free and statement.keys().isdisjoint(locators):
            free += locators
        return statement | {each: "any" for each in free if each not in statement}

    if tool == "PowerShell":
        if any(map(_names_commands, statements_for(agreed, name))):
            problem = "the grant names commands, and PowerShell reads them otherwise; use Bash"
            raise Denied(problem, code="not_granted")
        rules = (
            replace(rule, unless=None) if _names_commands(rule.unless or {}) else rule
            for rule in agreed.confirm
        )
        agreed = replace(agreed, confirm=tuple(rules))
    if not synonyms:
        return agreed
    return replace(agreed, arguments={key: fitted(each) for key, each in agreed.arguments.items()})


def _names_commands(statement: Statement) -> bool:
    rules = (rule for rule in statement.values() if isinstance(rule, ArgumentRule))
    return any(part.command for rule in rules for part in rule.parts)


def _faults(
    call: ToolCall, name: str, document: Document, authority: Authority
) -> Iterator[tuple[str, str]]:
    """What the document seems to say of this call, and would not be enforced: where, and why."""
    for limit in document.limits if call.tool not in BOOKKEEPING else ():
        # Another party's limits are for all its agents, and most say nothing about tools.
        if limit != PAYLOAD_LIMIT and (isinstance(document, Request) or counts_calls(limit)):
            remedy = "count calls with `budgets`, and bound an argument with `arguments`"
            yield f"limits.{limit}", f"the hook enforces no limit but {PAYLOAD_LIMIT}; {remedy}"
    stated: list[tuple[str, str, Statement]] = [
        *(("arguments", key, statement) for key, statement in document.arguments.items()),
        *(("budgets", each.tool, _summed(each.sum)) for each in document.budgets),
        *(("confirm", rule.tool, rule.unless or {}) for rule in document.confirm),
    ]
    stem = name.partition(":")[0]
    for field, key, statement in stated:
        # An agreement repeats a statement under each qualified form that it grants.
        is_copy = key != stem and field == "arguments" and statement == document.arguments.get(stem)
        if not is_copy and (problem := _misnamed(call, name, key, authority)):
            yield field, problem
        if stem in _ARGUMENTS and key.partition(":")[0] == stem and applies_to(key, name):
            is_merged = field == "arguments" and isinstance(document, Agreement)
            problems = *_unknown_arguments(stem, statement, is_merged), *_relative_paths(statement)
            for problem in problems:
                yield f"{field}.{key}", problem
    # Nothing tells which calls such a key was meant for. Other rules are for other providers too.
    is_own = isinstance(document, Request) or (
        isinstance(document, Rule) and set(document.match.provider) == {PROVIDER}
    )
    for field, key, _ in stated if is_own and call.tool not in BOOKKEEPING else ():
        if not _can_match(key, document, authority):
            yield field, _no_such_tool(key)
    asked = {tool for _, each in authority.documents for tool in _asked(each)}
    for field, key, _ in stated if name.startswith("mcp__") else ():
        if (
            _is_slip(key, name)
            and key not in asked
            and (field, name) not in (s[:2] for s in stated)
        ):
            problem = f"{key!r} nearly names {name!r}; if it is right, list it in `want.tools`"
            yield field, problem


def _is_slip(key: str, name: str) -> bool:
    """Whether one edit would make the key name the MCP tool. The hook sees no server's list."""
    parts = zip_longest(key.split("__"), name.split("__"), fillvalue="")
    differing = [(written, real) for written, real in parts if not matches(written, real)]
    if len(differing) != 1 or applies_to(key, name):
        return False
    # Real siblings often differ in a number or a first letter: `db1` and `db2`, `get` and `set`.
    written, real = (re.sub(r"\d", "", each[:200]) for each in differing[0])
    if written == real or written[:1] != real[:1] or min(len(written), len(real)) < 5:
        return False
    ours, theirs = ({w, *(w[:i] + w[i + 1 :] for i in range(len(w)))} for w in (written, real))
    return not ours.isdisjoint(theirs)


def _asked(document: Document) -> tuple[str, ...]:
    return (*document.require.tools, *document.want.tools) if isinstance(document, Request) else ()


def _can_match(key: str, document: Document, authority: Authority) -> bool:
    head = key.partition(":")[0].rstrip()
    start, star, _ = head.partition("*")
    if re.fullmatch("mcp__.+__.+", head) or (star and "mcp__".startswith(start[:5])):
        return True
    # Claude Code gains tools. It capitalises their names, and the user can vouch for one.
    asked = _asked(document)
    known = own_names()
    newer = (name for name in (*asked, *authority.tools) if re.fullmatch(r"[A-Z]\w+", name))
    return any(matches(head, name) for name in (*known.values(), *(set(newer) - known.keys())))


def _no_such_tool(key: str) -> str:
    from difflib import get_close_matches

    names = {_folded(each): name for own, name in own_names().items() for each in (own, name)}
    names["shell"] = "bash"
    alike = [names[word] for word in re.findall("[a-z]+", key.lower())[:1] if word in names]
    alike += [names[each] for each in get_close_matches(_folded(key), names, 1, 0.7)]
    if server := re.fullmatch(r"(?i)mcp_+(.+?)_*\*?", key):
        alike = [f"mcp__{server[1]}__*"]
    nearest = alike[0] if alike else f"mcp__SERVER__{key}"
    return (
        f"{key!r} matches no tool that the hook can name; the nearest is {nearest!r} (an MCP "
        "server's tools are 'mcp__SERVER__*', and a new tool of Claude Code's must be listed by "
        "its name in `want.tools`)"
    )


def _summed(argument: str | None) -> Statement:
    return {argument: "any"} if argument else {}


def _misnamed(call: ToolCall, name: str, key: str, authority: Authority) -> str | None:
    stem, (head, _, qualifier) = name.partition(":")[0], key.partition(":")
    if call.tool in (*BOOKKEEPING, "Skill"):
        return f"{key!r} is no tool of a grant, so nothing holds it" if key == call.tool else None
    if applies_to(key, name):
        return None
    if key.startswith("mcp__") and name.startswith(f"{key}__") and key.count("__") == 1:
        return _no_such_tool(key)
    if head == stem == "agent":
        # Claude Code finds a subagent by a loose spelling of its type.
        if matches(_folded(key), _folded(name)):
            raise Denied(f"spell the subagent's type as in {key!r}", code="not_granted")
    elif head == stem:
        if stem in authority.tools and not matches(key, "bash:git"):
            return (
                f"the hook cannot tell which calls are {key!r}; restrict {stem!r} by its "
                "arguments, or give `confirm` an `unless`"
            )
    elif stem in _ARGUMENTS:
        # As in Claude Code's own permissions: `Bash`, `Bash(npm test)`, `Web*`.
        written, spellings = head.partition("(")[0], (stem, *renamed_as(stem))
        if not (qualifier and applies_to(head, stem)) and any(
            matches(written, each) or _folded(written) == _folded(each) for each in spellings
        ):
            return f"{key!r} matches no tool, as the hook knows {call.tool} as {stem!r}"
    return None


def _unknown_arguments(tool: str, statement: Statement, is_merged: bool) -> Iterator[str]:
    """A merged statement has those for patterns in it, which may name other tools' arguments."""
    known = _ARGUMENTS[tool].split()
    for name in sorted(statement.keys() - {OTHERS, *known}):
        from difflib import get_close_matches

        rule = statement[name]
        may_be_for_others = is_merged and (isinstance(rule, str) or rule.optional)
        for nearest in get_close_matches(name, known, 1, 0.75 if may_be_for_others else 0):
            yield (
                f"{tool} has no argument {name!r}; the nearest is {nearest!r} "
                f"(it has: {', '.join(known)})"
            )


def _relative_paths(statement: Statement) -> Iterator[str]:
    for name in _PATHS:
        for part in rule.parts if isinstance(rule := statement.get(name), ArgumentRule) else ():
            for entries in filter(None, (part.like, part.one_of)):
                if not any(str(each).startswith(("/", "*")) for each in entries):
                    yield (
                        f"{name!r} is checked as an absolute path, which {entries[0]!r} never is; "
                        "write the whole path, or use a `path` rule and a scope such as './src/**'"
                    )


def _folded(name: str) -> str:
    import unicodedata

    return re.sub(r"[^\w*:]|_", "", unicodedata.normalize("NFKC", name)).casefold()
