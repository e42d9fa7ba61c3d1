"""Start a server as its client would, and draft a request and a map from what it lists."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Final, Literal, NamedTuple

from capneg._gateway import CLIENT_FEATURES
from capneg._messages import printable
from capneg._paths import (
    draft_map,
    fixed_start,
    guessed_entry,
    has_path,
    schemas_of,
    shipped_map,
    takes_paths,
)
from capneg._readers import ServerDescription
from capneg._upstream import CommandUpstream, HttpUpstream, McpUpstream
from capneg_ops.process import run_async
from capneg_ops.protect.configuration import (
    NAMES_PROJECT,
    Configuration,
    Launch,
    Server,
    split_flag,
)
from capneg_ops.protect.forbids import Forbids, hidden_in_home, portable
from capneg_schemas.scopes import escape

_SHOWS_ENVIRONMENT: Final = re.compile(
    r"(?i)(get|print|dump|list|show)[-_]?env(ironment)?(_?var\w*)?"
)
_OF_THE_LAUNCHER: Final = (
    "-m",
    "--directory",
    "--project",
    "--prefix",
    "--from",
    "--with",
    "node",
    "run",
)
_FOLDER_VARIABLE: Final = re.compile(
    r"(?i)(\w+_)?(allowed|base|data|docs?|files?|filesystem|fs|notes?|output|projects?|repo|root"
    r"|vault|work|working|workspace)_?(dirs?|director(y|ies)|folders?|roots?|paths?)|(\w+_)?vault"
)
_FOLDER_FLAG: Final = re.compile(
    r"(?i)-[\w-]*(dirs?|director(y|ies)|folders?|roots?|repo(sitory)?|vault|workspace)|--path"
)
_OF_THE_PROGRAM: Final = re.compile(
    r"(?i)cache|te?mp(?!l)|cert|config|(?<![a-z])(log|bin|lib|env|url)s?(?![a-z])|install|sdk|model"
    r"|plugin|profile|user.?data|python|venv|home|xdg|mount|route|endpoint|prefix|(http|sse)-path"
)
"""In the name of a flag or a variable whose folder is not one to work in."""
_MOUNT: Final = re.compile(
    r"(?:(?:^|,)(?:dst|destination|target)=|^[^:]+:|^)(/(?!/)[^,:]*)(?!:/)(?=$|[,:])"
)

_REQUEST: Final = """\
# What the agent may do {how}.
# Edit it freely: `capneg mcp protect` keeps your edits.
agent: client
want:
"""
_HOOK_EXAMPLES: Final = """\
# To restrict single calls too. Keep "git *" only while `tools` covers bash:git, as "*" does:
# that holds git to the scope, and you are asked about any git command that it cannot check.
# arguments:
#   bash: {command: {command: ["npm test", "pytest *", "git *"]}, "*": any}
#   web_fetch: {url: {url: ["https://docs.python.org/**"]}, "*": any}
# budgets: [{tool: web_search, calls: 20, per: 1d}]
# confirm: [{tool: "mcp__*__delete_*"}]
"""
_SERVER_EXAMPLES: Final = """\
# To restrict single calls too, with the server's own names for TOOL and ARGUMENT:
# arguments:
#   TOOL: {ARGUMENT: {one_of: [this, that]}, "*": any}
# budgets: [{calls: 200, per: 1d}]
# confirm: [{tool: TOOL}]
"""
_BUILT_IN_MAP: Final = """\
# capneg has a map of this server built in. An entry here replaces that of its tool.
tools: {}
"""
_OTHERS: Final = """\
# It seems to touch no files, so the text of its prompts, resources and later tools passes too.
others: text
"""


class Draft(NamedTuple):
    request: str
    """All but its forbids, which depend on what happens to the other servers."""
    path_map: str
    scope: list[str]
    notes: list[str]
    has_paths: bool
    disk: Literal["this", "container"] | None


def survey(launch: Launch, timeout: float) -> tuple[ServerDescription, bool]:
    """What the server offers, and whether it sees this machine's files."""

    async def ask() -> tuple[ServerDescription, bool]:
        upstream: McpUpstream = (
            HttpUpstream(launch.url, launch.headers, timeout, is_local=None)
            if launch.url
            else CommandUpstream(launch.words, timeout, is_local=None)
        )
        async with contextlib.aclosing(upstream):
            return await upstream.survey(
                lambda probe: probe.run(), CLIENT_FEATURES
            ), upstream.is_local

    with contextlib.chdir(launch.cwd), _environment(launch.env):
        return run_async(ask())


def draft(
    configuration: Configuration,
    server: Server,
    launch: Launch,
    found: ServerDescription,
    *,
    is_local: bool,
) -> Draft:
    schemas = {tool: forms[0] for tool, forms in schemas_of([found.tools]).items()}
    is_known = bool(shipped_map(found.info.get("name"), schemas))
    # A container has files too, under paths of its own.
    has_disk = is_local or not launch.url
    folders = _folders(launch, is_known=is_known) if is_local else {}
    own = _own_folders(configuration, server, folders) if is_local else _mounts(launch)
    has_paths = is_known or (has_disk and takes_paths(schemas))
    has_files = has_paths or bool(folders)
    entries = {
        tool: guessed_entry(tool, schema, is_local=has_disk) for tool, schema in schemas.items()
    }
    in_project = _project_patterns(configuration, server)
    if has_paths:
        scope = own or (in_project if has_disk else ["/**"])
    else:
        # Its text is held to the scope too. An editor may have no project open, so the server
        # depends on one only if its text is likely to name the project's files.
        arguments = (name for entry in entries.values() for name in entry)
        is_safe = server.project or configuration.client == "claude-code"
        scope = own or (in_project if is_local and (is_safe or "path" in arguments) else [])
    features = {*CLIENT_FEATURES, *(name for each in found.features.values() for name in each)}
    features -= {"sampling.context"}
    follows_project = any(each.startswith("./") for each in own)
    overlaps = _overlap(folders, server.project) if server.project else follows_project
    if is_local and own and not overlaps:
        # A client's roots would replace the server's folders with the project.
        features -= {"roots"}

    withheld = sorted(filter(_SHOWS_ENVIRONMENT.fullmatch, schemas)) if has_disk else []
    tools_offered = sorted(schemas.keys() - withheld)
    tools = tools_offered if withheld else ["*"]
    request = _REQUEST.format(how=f"through the MCP server {printable(server.name)}")
    request += _listed("  tools", tools) + _listed("  features", sorted(features))
    request += _scope(scope)

    guessed = draft_map(schemas, entries) + ("" if has_files else _OTHERS)
    path_map = _BUILT_IN_MAP if is_known else guessed
    notes = [f"{name} is left out, as variables often hold secrets" for name in withheld]
    blind = [name for name in tools_offered if not has_path(schemas[name])]
    if has_files and blind and not is_known:
        notes.append(
            "these tools take no path, so nothing holds them to the scope if they pick files "
            f"themselves: {', '.join(blind)[:300]}"
        )
    if has_paths and not scope:
        notes.append("it names no folder, so every path is denied until its request has a scope")
    if undecided := dict.fromkeys(re.findall(r"^ +# (.*): text$", path_map, re.MULTILINE)):
        names = ", ".join(undecided)[:200]
        notes.append(
            f"these arguments could reach any file, and are denied until you map them: {names}"
        )
    disk: Literal["this", "container"] = "this" if is_local else "container"
    return Draft(request, path_map, scope, notes, has_paths, disk if has_disk or is_known else None)


def whole_request(made: Draft, server: Server, forbids: Forbids) -> str:
    if made.disk is None:
        return made.request + _SERVER_EXAMPLES
    roots = _roots(made.scope, server.project)
    patterns = forbids.for_scope(roots, is_container=made.disk == "container")
    patterns += hidden_in_home(roots) if made.disk == "this" else []
    return made.request + _forbid(patterns) + _SERVER_EXAMPLES


def hook_scope(made: Iterable[Draft]) -> list[str]:
    """What the hook's request needs beside the project, as the servers' calls meet it too."""
    patterns = []
    for pattern in (each for draft in made if draft.has_paths for each in draft.scope):
        if any(Path.home().is_relative_to(root) for root in _roots([pattern], None)):
            # A forbid for the hidden folders would take Claude Code's own plans from it.
            patterns += [] if pattern == "/**" else ["~", "~/[!.]*/**"]
        elif not pattern.startswith("./"):
            patterns.append(pattern)
    return list(dict.fromkeys(patterns))


def hook_request(project: Path, others: list[str], forbids: Forbids) -> str:
    scope = ["./**", *others]
    patterns = forbids.for_scope(_roots(scope, project))
    if "~" in others and not project.is_relative_to(Path.home() / "Library"):
        patterns.append("~/Library")
    return hook_start(scope) + _forbid(patterns) + _HOOK_EXAMPLES


def hook_start(scope: list[str]) -> str:
    """The hook's request, up to its forbids."""
    request = _REQUEST.format(how="with any of Claude Code's tools, once the capneg plugin is on")
    return request + _listed("  tools", ["*"]) + _listed("  skills", ["*"]) + _scope(scope)


def _scope(scope: list[str]) -> str:
    return "  scope:\n" + _listed("    read", scope) + _listed("    write", scope) if scope else ""


def _forbid(patterns: list[str]) -> str:
    text = "forbid:\n"
    for pattern in patterns:
        remark = "    # but .example, .sample and .template" if ".env.{" in pattern else ""
        text += f"  - {quoted(pattern)}{remark}\n"
    return text


def _roots(scope: list[str], project: Path | None) -> list[Path]:
    """The project, and the folders that those patterns start in."""
    roots = [project] if project else []
    for pattern in scope:
        first, _, rest = pattern.partition("/")
        start = {"": Path("/"), "~": Path.home()}.get(first, project and project / first)
        if start:
            roots.append(
                Path(os.path.normpath(f"{start}/.{fixed_start(f'/{rest}')}".replace("//", "/")))
            )
    return list(dict.fromkeys(roots))


def _project_patterns(configuration: Configuration, server: Server) -> list[str]:
    if server.project and not configuration.project:
        return [f"{each}/**" for each in portable(server.project, None)]
    return ["./**"] if configuration.tells_project else []


def _own_folders(
    configuration: Configuration, server: Server, folders: dict[Path, bool]
) -> list[str]:
    # For a server that the user has in every project, this folder stands in for the open one.
    top = server.project or Path.cwd()
    is_pinned = server.project and not configuration.project
    patterns = []
    for folder, is_relative in folders.items():
        is_by_variable = NAMES_PROJECT.search(server.text) and folder.is_relative_to(top)
        follows_project = (is_relative or is_by_variable) and not is_pinned
        if follows_project and not configuration.tells_project:
            continue
        found = portable(folder, top if follows_project else configuration.project)
        if follows_project and not folder.is_relative_to(top):
            found[0] = escape(os.path.relpath(folder, top))
        patterns += [f"{each.rstrip('/')}/**" for each in found]
    return list(dict.fromkeys(patterns))


def _folders(launch: Launch, *, is_known: bool) -> dict[Path, bool]:
    """Those that its arguments or its variables give it to work in.

    Each comes with whether it is named by a relative path.
    """
    words = [part for word in launch.words for part in split_flag(word)]
    named = []
    for before, word in pairwise(words):
        flag = before if before.startswith("-") else ""
        if PurePath(before).name in _OF_THE_LAUNCHER or _OF_THE_PROGRAM.search(flag):
            continue
        # A bare word may be a subcommand, and `/` the start of a URL's path.
        if is_known or _FOLDER_FLAG.fullmatch(flag) or re.search(r"^[.~]|/.|./", word):
            named.append(word)
    for name, value in launch.env.items():
        if _FOLDER_VARIABLE.fullmatch(name) and not _OF_THE_PROGRAM.search(name):
            named += re.split("[,:]", value)
    # `os.path`, as these are any words: a Path raises for `~nobody`, and for a long one.
    paths = (os.path.expanduser(word) for word in named if word)  # noqa: PTH111
    places = {os.path.normpath(launch.cwd / path): path[0] != "/" for path in paths}
    return {Path(k): v for k, v in places.items() if os.path.isdir(k)}  # noqa: PTH112


def _mounts(launch: Launch) -> list[str]:
    """Where a container sees the folders that it is given."""
    places = (found[1] for word in launch.words[1:] if (found := _MOUNT.search(word)))
    return list(dict.fromkeys(f"{escape(place).rstrip('/')}/**" for place in places))


def _overlap(folders: Iterable[Path], project: Path) -> bool:
    real = project.resolve()
    return any(
        each.is_relative_to(real) or real.is_relative_to(each)
        for each in map(Path.resolve, folders)
    )


def _listed(key: str, values: list[str]) -> str:
    return f"{key}: [{', '.join(map(quoted, values))}]\n"


def quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=not value.isprintable())


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
