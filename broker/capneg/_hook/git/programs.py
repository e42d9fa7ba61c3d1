"""The files that git would run, or obey as its settings. The agent must be able to write none."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from capneg._hook.git.repository import Repository
from capneg._hook.git.shell import refusal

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
_EXPANSION: Final = re.compile(r"`|\$[\w{(](?<!\d)|\$\d/")


def controls(repository: Repository) -> Iterator[str]:
    """Present or not. Git also runs in each submodule, under that one's settings."""
    yield str(Path(repository.hooks, "pre-commit"))
    yield from (str(hook) for hook in Path(repository.hooks).glob("*") if hook.suffix != ".sample")
    for origin, key, value in repository.config:
        if origin.startswith("file:"):
            file = Path(repository.top, origin.removeprefix("file:"))
            yield str(file)
            if key.startswith(("include.", "includeif.")) and key.endswith(".path"):
                yield str(file.parent / Path(value).expanduser())
    settings = [*((key, value) for _, key, value in repository.config), *os.environ.items()]
    fetches = any(_PARTIAL.fullmatch(key) for key, _ in settings)
    for key, value in settings:
        is_run = _LOCAL.fullmatch(key) or (fetches and _FETCHING.fullmatch(key))
        if is_run and value not in ("", "true", "false"):
            yield from _named_by(key, value, {repository.top, repository.cwd})
    for submodule in repository.submodules():
        yield from controls(submodule)


def found_on_path(program: str, cwd: str) -> Iterator[str]:
    """Where the shell may find it. A relative folder on PATH moves with the working directory."""
    yield from filter(None, [shutil.which(program)])
    relative = (folder for folder in os.get_exec_path() if not folder.startswith("/"))
    yield from (str(Path(cwd, folder, program)) for folder in relative)


def _named_by(key: str, command: str, starts: set[str]) -> Iterator[str]:
    """Any word may be the script. One with no slash counts only if there is such a file."""
    command = _HOME.sub(lambda _: str(Path.home()), command.removeprefix("!"))
    if _EXPANSION.search(command):
        raise refusal(f"cannot tell which program git's {key[:200]} runs: it has an expansion")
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
