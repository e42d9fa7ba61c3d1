"""The files that git would run, or obey as its settings. The agent must be able to write none."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

from capneg._paths.files import Files
from capneg._paths.git_repository import Repository
from capneg_schemas.errors import Denied

# Every driver counts, since a `.gitattributes` that the agent writes can select any.
_LOCAL: Final = re.compile(
    r"""
      core\.(fsmonitor|pager|alternaterefscommand) | pager\..+ | gc\.recentobjectshook
    | diff\.external | diff\..+\.(command|textconv) | filter\..+\.(clean|smudge|process)
    | merge\..+\.driver | gpg\.(.+\.)?(program|defaultkeycommand)
    | (hook|trailer)\..+\.(command|cmd) | GIT_EXTERNAL_DIFF | GIT_PAGER | PAGER
    """,
    re.VERBOSE,
)
# In a partial clone, any command may fetch.
_PARTIAL: Final = re.compile(r"extensions\.partialclone|remote\..+\.promisor")
_FETCHING: Final = re.compile(
    r"""
      core\.(sshcommand|gitproxy|askpass) | credential\.(.+\.)?helper | remote\..+\.uploadpack
    | GIT_SSH | GIT_SSH_COMMAND | GIT_PROXY_COMMAND | GIT_ASKPASS | SSH_ASKPASS
    """,
    re.VERBOSE,
)
_HOME: Final = re.compile(r"\$HOME\b|\$\{HOME}")
_MOST_NAMED: Final = 8
_EXPANSION: Final = re.compile(r"`|\$[\w{(](?<!\d)|\$\d/")


class _Control(NamedTuple):
    path: str
    setting: str
    """What makes git obey it. None is named for a file of settings."""
    folder: str = ""
    """Where it has others like it beside it."""


def check_controls(repository: Repository, files: Files) -> None:
    """Call it before anything is listed, which may run a filter."""
    _require_unwritable(_controls(repository), files, repository.refusal)


def check_program(program: str, cwd: str, files: Files, refusal: Callable[[str], Denied]) -> None:
    """Wherever a shell may find it. A relative folder on PATH moves with the working directory."""
    relative = (folder for folder in os.get_exec_path() if not folder.startswith("/"))
    places = [shutil.which(program), *(str(Path(cwd, folder, program)) for folder in relative)]
    _require_unwritable((_Control(each, "PATH") for each in places if each), files, refusal)


def _require_unwritable(
    controls: Iterable[_Control], files: Files, refusal: Callable[[str], Denied]
) -> None:
    settings, places = set(), set()
    for path, setting, folder in set(controls):
        # The agent may be unable to write a link, and yet able to write its target.
        for place in {str(Path(path).absolute()), os.path.realpath(path)}:
            if _is_writable(place, files):
                settings.add(setting)
                places.add(folder if folder and Path(place).is_relative_to(folder) else place)
    if places:
        named = ", ".join(repr(each[:200]) for each in sorted(places)[:_MOST_NAMED])
        keys = ", ".join(sorted(settings - {""}))[:200] or "git's settings"
        raise refusal(
            f"would be a shell here, as the grant can write what git obeys; ask the user to forbid "
            f"{named}, to narrow the write scope, or to change {keys}"
        )


def _is_writable(path: str, files: Files) -> bool:
    try:
        files.checker.check(path, "write")
        files.check_unprotected(path)
    except Denied:
        return False
    return any(os.access(each, os.W_OK) for each in (Path(path), *Path(path).parents))


def _controls(repository: Repository) -> Iterator[_Control]:
    """Present or not. Git also runs in each submodule, under that one's settings."""
    hooks = Path(repository.hooks)
    # Each of Husky's hooks, in `.husky/_`, runs the script of its name in the folder above.
    folders = [hooks, hooks.parent] if hooks.name == "_" else [hooks]
    for folder in folders:
        for hook in (folder / "pre-commit", *folder.glob("*")):
            if hook.suffix != ".sample":
                yield _Control(str(hook), "core.hooksPath", str(folders[-1]))
    for origin, key, value in repository.config:
        if origin.startswith("file:"):
            file = Path(repository.top, origin.removeprefix("file:"))
            yield _Control(str(file), "")
            if key.startswith(("include.", "includeif.")) and key.endswith(".path"):
                yield _Control(str(file.parent / Path(value).expanduser()), key)
    settings = [*((key, value) for _, key, value in repository.config), *os.environ.items()]
    fetches = any(_PARTIAL.fullmatch(key) for key, _ in settings)
    for key, value in settings:
        is_run = _LOCAL.fullmatch(key) or (fetches and _FETCHING.fullmatch(key))
        if is_run and value not in ("", "true", "false"):
            command = _HOME.sub(lambda _: str(Path.home()), value.removeprefix("!"))
            if _EXPANSION.search(command):
                raise repository.refusal(
                    f"cannot tell which program git's {key[:200]} runs, as it has an expansion; "
                    f"ask the user to set {key[:200]} to the program's own name"
                )
            for path in _named_by(command, {repository.top, repository.cwd}):
                yield _Control(path, key, _virtual_environment(path))
    for submodule in repository.submodules():
        yield from _controls(submodule)


def _virtual_environment(program: str) -> str:
    """That of Python which the program is in, if any. It loads its modules from there."""
    folder = Path(program).parent.parent
    return str(folder) if os.path.lexists(folder / "pyvenv.cfg") else ""


def _named_by(command: str, starts: set[str]) -> Iterator[str]:
    """Any word may be the script. One with no slash counts only if there is such a file."""
    words = {os.path.expanduser(word) for word in _words(command)}  # noqa: PTH111
    # The command may change to a folder that it names, and PATH may have relative ones.
    relative = [folder for folder in os.get_exec_path() if not folder.startswith("/")]
    named = {Path(start, word) for start in starts for word in (*words, *relative)}
    folders = {*map(Path, starts), *filter(os.path.isdir, named)}
    for word in words:
        yield from filter(None, [shutil.which(word)] if "/" not in word else [])
        for folder in folders:
            if "/" in word and not re.search(r"\s", word):
                yield str(folder / word)
            matches = (word, *glob.glob(word, root_dir=folder))  # noqa: PTH207
            yield from filter(os.path.isfile, (str(folder / match) for match in matches))
    for module in re.findall(r"python.*?\s-m\s*['\"]?(\w+)", command):
        # Python looks in its working directory first.
        for folder in folders:
            yield from (str(folder / name) for name in (f"{module}.py", f"{module}/__init__.py"))


def _words(text: str) -> set[str]:
    """The text itself, its words, and theirs in turn, as in `sh -c '…'` or `--file=…`."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        parts = list(lexer)
    except ValueError:
        parts = re.split(r"""[\s'"\\]""", text)
    if parts == [text]:
        parts = [text.partition("=")[2], text[2:] if re.match(r"-\w", text) else ""]
    return {text}.union(*(_words(part) for part in parts if part and part != text))
