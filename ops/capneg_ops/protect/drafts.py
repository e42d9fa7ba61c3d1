"""Start a server as its client would, and draft a request and a map from what it lists."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Final, NamedTuple

from capneg._gateway import CLIENT_FEATURES
from capneg._messages import printable
from capneg._paths import (
    Protected,
    Schema,
    draft_map,
    guessed_entry,
    schemas_of,
    shipped_map,
    takes_paths,
)
from capneg._readers import OWN_FOLDER, ServerDescription, spellings
from capneg._upstream import CommandUpstream, HttpUpstream, McpUpstream
from capneg_ops.process import run_async
from capneg_ops.protect.configuration import Configuration, Launch, Server
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import escape

_SECRETS: Final = (
    "/**/.env",
    # Every `.env.*` but `.env.example`, `.env.sample` and `.env.template`.
    "/**/.env.{[!eEsStT]*,e[!xX]*,ex[!aA]*,s[!aA]*,sa[!mM]*,t[!eE]*,te[!mM]*,temp,*.*}",
    "/**/{secrets,.secrets}",
    "/**/*.{pem,key,p12,pfx,creds}",
    "/**/id_{rsa,dsa,ecdsa,ed25519}",
    "/**/{.ssh,.aws,.gnupg,.kube,.netrc,.pypirc,.git-credentials}",
    f"~/{{{OWN_FOLDER},.npmrc,.claude.json,.claude/.credentials.json,.cursor/mcp.json}}",
    "~/{.azure,.docker,.config/gcloud,.config/gh}",
    "/**/claude_desktop_config.json",
)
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
_PROJECT_VARIABLE: Final = re.compile(r"\$\{(workspace\w+|(env:)?(CLAUDE_PROJECT_DIR|PWD))\b")
_FOLDER_VARIABLE: Final = re.compile(
    r"(?i)\w*(dir|dirs|directory|directories|folder|root|vault\w*)"
)
_MOUNT: Final = re.compile(
    r"(?:(?:^|,)(?:dst|destination|target)=|^[^:]+:|^)(/(?!/)[^,:]*)(?!:/)(?=$|[,:])"
)

_REQUEST: Final = """\
# What the agent may do {how}.
# Edit it freely: `capneg mcp protect` never overwrites it.
agent: client
want:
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
    path_map: str
    scope: list[str]
    notes: list[str]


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
    own = _own_folders(configuration, server, launch) if is_local else _mounts(launch)
    has_files = is_known or (has_disk and (bool(is_local and own) or takes_paths(schemas)))
    in_project = _project_patterns(configuration, server)
    scope = (own or (in_project if has_disk else ["/**"])) if has_files else []
    features = {*CLIENT_FEATURES, *(name for each in found.features.values() for name in each)}
    features -= {"sampling.context"}
    if is_local and server.project and own and not _overlap(_folders(launch), server.project):
        # A client's roots would replace the server's folders with the project.
        features -= {"roots"}

    withheld = sorted(filter(_SHOWS_ENVIRONMENT.fullmatch, schemas)) if has_disk else []
    tools = sorted(schemas.keys() - withheld) if withheld else ["*"]
    request = _REQUEST.format(how=f"through the MCP server {printable(server.name)}")
    request += _listed("  tools", tools) + _listed("  features", sorted(features))
    if has_disk or is_known:
        request += _paths(configuration, scope)

    path_map = _BUILT_IN_MAP if is_known else _map(schemas, has_files, has_disk)
    notes = [f"{name} is left out, as variables often hold secrets" for name in withheld]
    if has_files and not scope:
        notes.append("it names no folder, so every path is denied until its request has a scope")
    if undecided := dict.fromkeys(re.findall(r"^ +# (.*): text$", path_map, re.MULTILINE)):
        names = ", ".join(undecided)[:200]
        notes.append(
            f"these arguments could reach any file, and are denied until you map them: {names}"
        )
    return Draft(request, path_map, scope, notes)


def hook_request(configuration: Configuration, scopes: Iterable[str]) -> str:
    """For Claude Code's own tools. Its servers' calls meet this too, so their folders are in it."""
    request = _REQUEST.format(how="with any of Claude Code's tools, once the capneg plugin is on")
    request += _listed("  tools", ["*"]) + _listed("  skills", ["*"])
    others = (each for each in scopes if not each.startswith("./") and each != "/**")
    return request + _paths(configuration, ["./**", *dict.fromkeys(others)])


def _map(schemas: dict[str, Schema], has_files: bool, has_disk: bool) -> str:
    entries = {
        tool: guessed_entry(tool, schema, has_files=has_files, is_local=has_disk)
        for tool, schema in schemas.items()
    }
    return draft_map(schemas, entries) + ("" if has_files else _OTHERS)


def _paths(configuration: Configuration, scope: list[str]) -> str:
    text = "  scope:\n" + _listed("    read", scope) + _listed("    write", scope) if scope else ""
    text += "forbid:\n"
    for pattern in (*_SECRETS, *_unprotected_configuration(configuration)):
        remark = "    # but .example, .sample and .template" if ".env." in pattern else ""
        text += f"  - {_quoted(pattern)}{remark}\n"
    return text


def _unprotected_configuration(configuration: Configuration) -> list[str]:
    """Its place, if that is not one where every gateway expects a client's configuration."""
    path = configuration.path.resolve()
    try:
        Protected([], [], None).check_writes([str(path)], local=True, extent="path")
    except Denied:
        return []
    return _portable(path, configuration.project)


def _project_patterns(configuration: Configuration, server: Server) -> list[str]:
    if server.is_local and server.project:
        return [f"{each}/**" for each in _portable(server.project, None)]
    return [] if configuration.client == "claude-desktop" else ["./**"]


def _own_folders(configuration: Configuration, server: Server, launch: Launch) -> list[str]:
    # For a server that the user has in every project, this folder stands in for the open one.
    top = server.project or Path.cwd()
    patterns = []
    for folder, is_relative in _folders(launch).items():
        is_by_variable = _PROJECT_VARIABLE.search(server.text) and folder.is_relative_to(top)
        follows_project = (is_relative or is_by_variable) and not server.is_local
        if follows_project and configuration.client == "claude-desktop":
            continue
        found = _portable(folder, top if follows_project else configuration.project)
        if follows_project and not folder.is_relative_to(top):
            found[0] = escape(os.path.relpath(folder, top))
        patterns += [f"{each.rstrip('/')}/**" for each in found]
    return list(dict.fromkeys(patterns))


def _folders(launch: Launch) -> dict[Path, bool]:
    """Those that its arguments or its variables name, but for where its own code is.

    Each comes with whether it is named by a relative path.
    """
    words = [part for word in launch.words for part in _split(word)]
    named = [
        word for before, word in pairwise(words) if PurePath(before).name not in _OF_THE_LAUNCHER
    ]
    for name, value in launch.env.items():
        if _FOLDER_VARIABLE.fullmatch(name) and not re.search("(?i)cache|te?mp|cert|config", name):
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


def _portable(path: Path, project: Path | None) -> list[str]:
    """Patterns for the path, from the project or the home folder where it lies in one."""
    starts = [(each, ".") for each in (spellings(project) if project else ())]
    starts += [(each, "~") for each in spellings(Path.home())]
    patterns = []
    for place in (path, path.resolve()):
        relative = (
            f"{sign}/{escape(str(place.relative_to(start)))}".removesuffix("/.")
            for start, sign in starts
            if place.is_relative_to(start)
        )
        patterns.append(next(relative, escape(str(place))))
    return list(dict.fromkeys(patterns))


def _split(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("-") else [word]


def _listed(key: str, values: list[str]) -> str:
    return f"{key}: [{', '.join(map(_quoted, values))}]\n"


def _quoted(value: str) -> str:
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
