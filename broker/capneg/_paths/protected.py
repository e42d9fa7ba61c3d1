"""What no grant opens: the files through which an agent could change what binds it."""

import os
import re
import shutil
import site
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from capneg._paths.checker import PathChecker
from capneg._paths.history import is_git_store
from capneg._paths.registry import OwnFiles, running, state_folder
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import escape, is_forbidden, split_literal

# What a path there names depends on the process, and one of them holds the environment.
OF_PROCESSES: Final = ("/proc", "/dev")
_PROGRAMS: Final = ("capneg", "git")
_START_UP: Final = (
    *(".bashrc", ".bash_profile", ".bash_login", ".profile"),
    *(".zshenv", ".zshrc", ".zprofile", ".zlogin"),
)
_CLAUDE_FILES: Final = (".claude", ".claude.json", ".mcp.json")
_CLAUDE_PARTS: Final = (
    *("", "settings.json", "settings.local.json"),
    *("agents", "commands", "hooks", "plugins", "rules", "skills"),
)
_CLIENT_FILES: Final = (
    *(".cursor/mcp.json", ".vscode/mcp.json", ".vscode/settings.json", ".roo/mcp.json"),
    *("Code*/User/**/mcp.json", "Code*/User/**/settings.json"),
    *(".codex/config.toml", ".gemini/settings.json", ".kiro/settings/mcp.json"),
    *(".zed/settings.json", ".config/zed/settings.json"),
    *(".continue/mcpServers", ".continue/config.*"),
    *("claude_desktop_config.json", "cline_mcp_settings.json", "mcp_config.json"),
    *("opencode.json", "opencode.jsonc"),
)
"""Where MCP clients other than Claude Code keep the commands that start their servers."""
_STORE_PARTS: Final = {name.casefold(): name for name in ("HEAD", "objects", "refs", "commondir")}
_HEAD_BYTES: Final = 256
_KEPT_VARIABLES: Final = ("BINDING", "GRANT", "JWKS", "MAPS", "POLICY", "REQUEST", "SUBAGENTS")
_SECRET_VARIABLES: Final = ("CREDS", "KEY", "SECRET_KEY_FILE", "TOKEN_FILE")
"""After `CAPNEG_`. A gateway that Claude Code starts inherits those that set up the hook."""

_Paths = Iterable[str | Path]


class Protected:
    """What one enforcement point keeps from the agent, whatever the scope says.

    `kept` are the files that it reads or writes itself, and `secret` those that may not be read
    either. `has_shell` says that the agent's calls are run by the user's shell.
    """

    def __init__(
        self, kept: _Paths, secret: _Paths, cwd: str | None, *, has_shell: bool = False
    ) -> None:
        self.own = OwnFiles(
            _with_targets([*kept, state_folder(), *_named_by(_KEPT_VARIABLES)]),
            _with_targets(_with_volumes([*secret, *_named_by(_SECRET_VARIABLES)])),
        )
        self._cwd = cwd
        self._has_shell = has_shell

    def without_secrets(self, scope: AgreedScope) -> AgreedScope:
        """Ask for each call, as another gateway may have started."""
        secrets = frozenset(path for files in (self.own, *running()) for path in files.secret)
        unreadable = OF_PROCESSES + _escaped(secrets)
        return replace(scope, read=replace(scope.read, except_=scope.read.except_ + unreadable))

    def check_writes(self, paths: Iterable[str], *, local: bool, extent: str) -> None:
        """Raise `Denied` if one is protected. `extent` is as in a path map."""
        own = sorted({path for files in (self.own, *running()) for path in chain(*files)})
        groups = self._listed | {"capneg's own files": ((), own)}
        patterns = {
            what: names + _escaped(frozenset(places)) for what, (names, places) in groups.items()
        }
        places = [place.casefold() for _, places in groups.values() for place in places]
        everything, is_store = tuple(chain(*patterns.values())), cache(_is_store)
        may_replace = local and extent not in ("path", "folder")
        for path in paths:
            readings = {path, os.path.normpath(path)}
            if local:
                readings |= set(map(os.path.realpath, readings))
                _check_git_stores(path, readings, is_store)
            is_tree = may_replace and Path(path).is_dir()
            if _reaches(path, everything, local, is_tree):
                kinds = (k for k, each in patterns.items() if _reaches(path, each, local, is_tree))
                raise _protected(path, next(kinds, "the protected files"))
            # A link or a file in a folder's place would redirect what is found beneath it.
            folders = tuple(f"{each}/".casefold() for each in readings)
            if may_replace and any(place.startswith(folders) for place in places):
                raise _protected(path, "the folders that lead to protected files")

    @cached_property
    def _listed(self) -> dict[str, tuple[tuple[str, ...], list[str]]]:
        """Patterns and places, each under what it is. They take in all that is beneath them."""
        home, cwd = Path.home(), self._cwd
        config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
        roots = [home, *map(Path, filter(None, (cwd, os.environ.get("CLAUDE_PROJECT_DIR"))))]
        groups: dict[str, tuple[tuple[str, ...], _Paths]] = {
            "git's own files": (_anywhere([".git"]), (home / ".gitconfig", config / "git")),
            "capneg's requests and maps": (_anywhere([".capneg"]), (r / ".capneg" for r in roots)),
            "Claude Code's settings": (_anywhere(_CLAUDE_FILES), _claude_files(roots)),
            "the settings of MCP clients": (
                _anywhere(_CLIENT_FILES),
                (root / name for root in roots for name in _CLIENT_FILES if (root / name).exists()),
            ),
            "the settings of the shell or the system": (
                OF_PROCESSES,
                ("/etc", *(home / name for name in _START_UP)) if self._has_shell else (),
            ),
            "the programs on PATH or capneg's Python": ((), _programs(cwd)),
        }
        return {what: (names, _with_targets(paths)) for what, (names, paths) in groups.items()}


def with_link_targets(scope: AgreedScope) -> AgreedScope:
    """The scope, with its forbids extended to where they lead on this machine."""
    read, write = (
        replace(paths, except_=(*paths.except_, *_behind_links(paths)))
        for paths in (scope.read, scope.write)
    )
    return AgreedScope(read, write)


def fixed_start(pattern: str) -> str:
    """The segments before its first wildcard."""
    return split_literal(pattern)[0]


def _behind_links(paths: PathSet) -> Iterator[str]:
    """The real paths of what the forbids name through a symbolic link.

    The link is sought in a forbid's fixed start and, for `/**/NAME`, at the top of the scope.
    """
    tops = {fixed_start(pattern) for pattern in chain(*paths.within)}
    for pattern in paths.except_:
        fixed, rest = split_literal(pattern)
        if fixed and (real := os.path.realpath(fixed)) != fixed:
            yield escape(real) + rest
        if name := re.fullmatch(r".*/\*\*/([^/]+)(/\*\*)?", pattern):
            beside = (entry for top in {*tops, fixed} for entry in Path(top or "/").glob("*"))
            for entry in beside if name[1] != "**" else ():
                if entry.is_symlink() and is_forbidden((pattern,), str(entry)):
                    yield escape(os.path.realpath(entry))


@lru_cache(maxsize=64)
def _escaped(paths: frozenset[str]) -> tuple[str, ...]:
    return tuple(map(escape, sorted(paths)))


def _named_by(variables: Iterable[str]) -> Iterator[str]:
    """A variable may hold a file's content in place of its path."""
    values = (os.environ.get(f"CAPNEG_{name}", "") for name in variables)
    return filter(os.path.lexists, values)


def _reaches(path: str, patterns: tuple[str, ...], local: bool, is_tree: bool) -> bool:
    others = PathChecker(AgreedScope(PathSet(), PathSet((("/**",),), patterns)), local=local)
    try:
        others.check(path, "write", tree=is_tree, follows_links=False)
    except Denied:
        return True
    return False


def _check_git_stores(path: str, readings: set[str], is_store: Callable[[str], bool]) -> None:
    """Git takes a folder of any name for a store, and runs what its `config` names."""
    if any(is_store(str(folder)) for each in readings for folder in Path(each).parents):
        raise _protected(path, "git's own files")
    for part in (part for each in map(Path, readings) for part in (each, *each.parents)):
        if (name := part.name.casefold()) in _STORE_PARTS:
            has = {k for k, v in _STORE_PARTS.items() if os.path.lexists(part.parent / v)} | {name}
            if has >= {"head", "objects", "refs"} or has >= {"head", "commondir"}:
                raise _would_make_store(path, f"with what is beside {part.name!r} already")


def check_head(path: str, content: Callable[[], object]) -> None:
    """Raise `Denied` if the file would be what git takes for the `HEAD` of a store."""
    if Path(path).name.casefold() == "head" and not _is_plain_text(content()):
        raise _would_make_store(path, "if a file named HEAD holds a ref or a commit's id")


def _is_store(folder: str) -> bool:
    if not is_git_store(folder):
        return False
    head = Path(folder, "HEAD")
    if head.is_symlink() or not head.is_file():
        return head.is_symlink()
    with head.open(encoding="latin-1") as file:
        start = file.read(_HEAD_BYTES)
    return not (start and _is_plain_text(start))


def _is_plain_text(content: object) -> bool:
    return isinstance(content, str) and not re.search(r"(?m)^(ref:|[0-9a-fA-F]{40})", content)


def _would_make_store(path: str, when: str) -> Denied:
    problem = (
        f"no grant covers write {path[:200]!r} because of its name: {when}, git could take the "
        "folder for a repository; use another name, or a tool that writes a file's whole text"
    )
    return Denied(problem, code="protected")


def _protected(path: str, what: str) -> Denied:
    return Denied(f"no grant covers write {path[:200]!r}: it is among {what}", code="protected")


def _anywhere(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"/**/{name}" for name in names)


def _with_volumes(paths: _Paths) -> Iterator[Path]:
    """Kubernetes rotates a token or a secret by writing it to a new folder beside its link."""
    for path in map(Path, paths):
        yield path
        if os.path.lexists(path.parent / "..data"):
            yield path.parent


def _with_targets(paths: _Paths) -> list[str]:
    readings = (os.path.abspath, os.path.realpath)
    return sorted({read(os.fspath(path)) for path in paths for read in readings})


def _claude_files(roots: list[Path]) -> Iterator[str | Path]:
    """They are named one by one for the sake of those that are links, as to a dotfiles folder."""
    folders = [root / ".claude" for root in roots]
    folders += map(Path, filter(None, [os.environ.get("CLAUDE_CONFIG_DIR")]))
    yield from (folder / part for folder in folders for part in _CLAUDE_PARTS)
    yield from (root / name for root in roots for name in _CLAUDE_FILES)
    yield "/Library/Application Support/ClaudeCode"
    yield "/etc/claude-code"
    yield from filter(None, map(os.environ.get, ("CLAUDE_PLUGIN_ROOT", "CLAUDE_ENV_FILE")))


def _programs(cwd: str | None) -> Iterator[str | Path]:
    yield from (*sys.path, sys.executable, site.getusersitepackages())
    yield Path(sys.prefix, "pyvenv.cfg")
    yield from filter(None, map(shutil.which, _PROGRAMS))
    for folder in os.get_exec_path():
        if folder.startswith("/"):
            yield folder
        elif cwd:
            yield from (Path(cwd, folder, program) for program in _PROGRAMS)
