"""What no grant opens: the files through which an agent could change what binds it."""

import os
import re
import shutil
import site
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from capneg._paths.reach import Reach
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.errors import Denied

# What a path there names depends on the process, and one of them holds the environment.
_OF_PROCESSES: Final = ("/proc", "/dev")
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
    *(".cursor/mcp.json", ".vscode/mcp.json", "Code/User/mcp.json", ".roo/mcp.json"),
    *(".codex/config.toml", ".gemini/settings.json", ".zed/settings.json"),
    *(".config/zed/settings.json", ".kiro/settings/mcp.json", ".continue/mcpServers"),
    *("claude_desktop_config.json", "cline_mcp_settings.json", "mcp_config.json"),
    *("opencode.json", "opencode.jsonc"),
)
"""Where MCP clients other than Claude Code keep the commands that start their servers."""

_Paths = Iterable[str | Path]


class Protected:
    """What one enforcement point keeps from the agent, whatever the scope says.

    `own` are the files that it reads or writes itself, and `secret` those that may not be read
    either. `has_shell` says that the agent's calls are run by the user's shell.
    """

    def __init__(
        self, own: _Paths, secret: _Paths, cwd: str | None, *, has_shell: bool = False
    ) -> None:
        self._secret = _with_targets(secret)
        self._own = [*own, *self._secret]
        self._cwd = cwd
        self._has_shell = has_shell

    def narrow(self, scope: AgreedScope, *, local: bool) -> AgreedScope:
        """The scope less the secrets and, on this machine, less where its forbids lead."""
        if not local:
            return scope
        read, write = (
            replace(paths, except_=(*paths.except_, *_behind_links(paths.except_)))
            for paths in (scope.read, scope.write)
        )
        unreadable = (*_OF_PROCESSES, *map(as_pattern, self._secret))
        return AgreedScope(replace(read, except_=read.except_ + unreadable), write)

    def check_write(self, path: str, *, local: bool = True, tree: bool = True) -> None:
        """Raise `Denied` if the path is protected. With `tree`, a folder there may be replaced."""
        readings = {path, os.path.normpath(path)}
        if local:
            readings |= set(map(os.path.realpath, readings))
            _check_git_stores(path, readings)
        is_folder = local and Path(path).is_dir()
        for what, unprotected in self._groups.items():
            try:
                Reach(unprotected, local=local).check(
                    path, "write", tree=tree and is_folder, follows_links=False
                )
            except Denied:
                raise _protected(path, what) from None
        # A link or a file put in a folder's place would redirect what is to be found beneath it.
        folders = tuple(f"{each}/".casefold() for each in readings)
        places = (place for _, places in self._listed.values() for place in places)
        if local and tree and any(place.casefold().startswith(folders) for place in places):
            raise _protected(path, "the folders that lead to protected files")

    @cached_property
    def _groups(self) -> dict[str, AgreedScope]:
        """For each kind of protected file, the scope of all other files."""
        return {
            what: AgreedScope(
                PathSet(), PathSet((("/**",),), (*patterns, *map(as_pattern, places)))
            )
            for what, (patterns, places) in self._listed.items()
        }

    @cached_property
    def _listed(self) -> dict[str, tuple[tuple[str, ...], list[str]]]:
        """Patterns and places, each under what it is. They take in all that is beneath them."""
        home, cwd = Path.home(), self._cwd
        config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
        roots = [home, *map(Path, filter(None, (cwd, os.environ.get("CLAUDE_PROJECT_DIR"))))]
        groups: dict[str, tuple[tuple[str, ...], _Paths]] = {
            "git's own files": (_anywhere([".git"]), (home / ".gitconfig", config / "git")),
            "capneg's own files": ((), self._own),
            "Claude Code's settings": (_anywhere(_CLAUDE_FILES), _claude_files(roots)),
            "the settings of MCP clients": (
                _anywhere(_CLIENT_FILES),
                (root / name for root in roots for name in _CLIENT_FILES if (root / name).exists()),
            ),
            "the settings of the shell or the system": (
                _OF_PROCESSES,
                ("/etc", *(home / name for name in _START_UP)) if self._has_shell else (),
            ),
            "the programs on PATH or capneg's Python": ((), _programs(cwd)),
        }
        return {what: (names, _with_targets(paths)) for what, (names, paths) in groups.items()}


def as_pattern(path: str) -> str:
    """A brace stands as `?`, which only takes in more."""
    return re.sub("[{}]", "?", re.sub(r"[*?\[]", r"[\g<0>]", path))


def fixed_start(pattern: str) -> str:
    """The segments before its first wildcard."""
    return re.sub(r"/[^/]*[*?\[{].*|/$", "", pattern)


def _behind_links(patterns: Iterable[str]) -> Iterator[str]:
    """Each pattern whose fixed start is or passes a symbolic link, by the real path."""
    for pattern in patterns:
        fixed = fixed_start(pattern)
        if fixed and (real := os.path.realpath(fixed)) != fixed:
            yield as_pattern(real) + pattern.removeprefix(fixed)


def _check_git_stores(path: str, readings: set[str]) -> None:
    """Git takes any folder with a `HEAD` for a store, and runs what its `config` names."""
    reals = [Path(os.path.realpath(each)) for each in readings]
    if any(
        os.path.lexists(folder / "HEAD")
        and any(os.path.lexists(folder / name) for name in ("objects", "commondir"))
        for real in reals
        for folder in real.parents
    ):
        raise _protected(path, "git's own files")
    if any(real.name.casefold() == "head" for real in reals):
        problem = (
            f"no grant covers write {path[:200]!r} because of its name: a file named HEAD, in "
            "any letter case, could make git take its folder for a repository; use another name"
        )
        raise Denied(problem, code="protected")


def _protected(path: str, what: str) -> Denied:
    return Denied(f"no grant covers write {path[:200]!r}: it is among {what}", code="protected")


def _anywhere(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"/**/{name}" for name in names)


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
