"""What no grant opens: the files through which an agent could change what binds it."""

import os
import re
import shutil
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

from capneg._hook.settings import Settings

# What a path there names depends on the process, and one of them holds the environment.
_OF_PROCESSES: Final = ("/proc", "/dev")
_PROGRAMS: Final = ("capneg", "git")
_START_UP: Final = (
    *(".bashrc", ".bash_profile", ".bash_login", ".profile"),
    *(".zshenv", ".zshrc", ".zprofile", ".zlogin"),
)
_CLAUDE_PARTS: Final = (
    *("", "settings.json", "settings.local.json"),
    *("agents", "commands", "hooks", "plugins", "skills"),
)


def unreadable(settings: Settings) -> tuple[str, ...]:
    return (*_OF_PROCESSES, *map(as_pattern, _with_targets(settings.secret_files)))


class Unwritable:
    """Patterns and places, each under what it is. They take in all that is beneath them."""

    def __init__(self, settings: Settings, cwd: str | None) -> None:
        home = Path.home()
        config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
        groups: dict[str, tuple[tuple[str, ...], Iterable[str | Path]]] = {
            "git's own files": (("/**/.git",), (home / ".gitconfig", config / "git")),
            "the hook's grant, binding or keys": ((), _hook_files(settings)),
            "Claude Code's settings": (
                ("/**/.claude", "/**/.claude.json", "/**/.mcp.json"),
                _claude_files(home, cwd),
            ),
            "the settings of the shell or the system": (
                _OF_PROCESSES,
                ("/etc", *(home / name for name in _START_UP)),
            ),
            "the programs on PATH or the hook's Python": ((), _programs(cwd)),
        }
        self.places: set[str] = set()
        self.patterns: dict[str, tuple[str, ...]] = {}
        for what, (patterns, paths) in groups.items():
            places = _with_targets(paths)
            self.places.update(places)
            self.patterns[what] = (*patterns, *map(as_pattern, places))


def could_make_git_store(path: str) -> bool:
    """Git takes any folder with a `HEAD` for a store, and runs what its `config` names."""
    return Path(os.path.realpath(path)).name.casefold() == "head"


def is_in_git_store(path: str) -> bool:
    """Whether the path is in a repository's store that is not named `.git`."""
    real = Path(os.path.realpath(path))
    return any(
        os.path.lexists(folder / "HEAD")
        and any(os.path.lexists(folder / name) for name in ("objects", "commondir"))
        for folder in real.parents
    )


def as_pattern(path: str) -> str:
    """A brace stands as `?`, which only takes in more."""
    return re.sub("[{}]", "?", re.sub(r"[*?\[]", r"[\g<0>]", path))


def _with_targets(paths: Iterable[str | Path]) -> list[str]:
    readings = (os.path.abspath, os.path.realpath)
    return sorted({read(os.fspath(path)) for path in paths for read in readings})


def _hook_files(settings: Settings) -> Iterator[str | Path]:
    yield from settings.files
    if settings.subagents:
        # Each may be a link to somewhere else.
        yield from Path(settings.subagents).glob("*")


def _claude_files(home: Path, cwd: str | None) -> Iterator[str | Path]:
    """They are named one by one for the sake of those that are links, as to a dotfiles folder."""
    roots = [home, *map(Path, filter(None, (cwd, os.environ.get("CLAUDE_PROJECT_DIR"))))]
    folders = [root / ".claude" for root in roots]
    folders += map(Path, filter(None, [os.environ.get("CLAUDE_CONFIG_DIR")]))
    yield from (folder / part for folder in folders for part in _CLAUDE_PARTS)
    yield from (root / name for root in roots for name in (".claude.json", ".mcp.json"))
    yield "/Library/Application Support/ClaudeCode"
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
