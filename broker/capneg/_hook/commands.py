"""Named commands: which of those that a `command` rule admits need no question about paths.

A statement only restricts, so it must not open a file that the question kept shut. An entry that
is spelt out is its author's choice, unless the grant is delegated: its holder wrote it then. The
words after a `*` are the model's, and what they do depends on the program: `grep -r key` and
`rm README.md` look as harmless as `pytest -q tests`. So only a known program's words can pass.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from capneg._hook.authority import Authority
from capneg._hook.call import ToolCall
from capneg._hook.files import ProjectFiles
from capneg._hook.programs import Role, Word, is_known, needs_operand, roles
from capneg_schemas.decision import statements_for
from capneg_schemas.documents import ArgumentRule
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import is_forbidden
from capneg_schemas.values import Command, CommandSet, command_entry, parse_command

_USUAL_ARGUMENTS: Final = (
    *("command", "description", "run_in_background"),
    *("persistent", "timeout", "timeout_ms"),
)
"""Any other, such as `dangerouslyDisableSandbox`, changes what the command can do."""


def check_named(
    call: ToolCall, name: str, authority: Authority, files: ProjectFiles, question: str | None
) -> str | None:
    """For a call that has passed the statements. Returns what to ask in place of `question`."""
    statements = statements_for(authority.agreed, name) if authority.agreed else ()
    rules = (each.get("command") for each in statements)
    parts = (part for rule in rules if isinstance(rule, ArgumentRule) for part in rule.parts)
    entries = [entry for part in parts for entry in part.command or ()]
    if not (entries and isinstance(text := call.arguments.get("command"), str)):
        return question
    command = parse_command(text)
    matching = (command_entry(entry) for entry in entries if CommandSet([entry]).includes(command))
    entry = max(matching, key=lambda each: (not each.is_open, len(each.words)))
    words = shlex.split(text) if command.is_open else command.words
    chosen = 0 if authority.is_delegated else len(entry.words)
    found = roles(words, chosen)
    further = found if words[chosen:] else []
    if forbidden := next(_forbidden(further, files), None):
        problem = f"the grant does not cover this command: {forbidden[:200]!r} is forbidden"
        raise Denied(problem, code="not_granted")
    doubt = _check_protected(further, files, has_glob=command.is_open)
    is_usual = all(name in _USUAL_ARGUMENTS or not value for name, value in call.arguments.items())
    if not question or doubt or command.is_open or not is_usual:
        return doubt or question
    if any(_forbidden([*roles(words, 0), ("unknown", words[0])], files)):
        return question
    try:
        if os.path.realpath(files.place(".")) != os.path.realpath(files.project or ""):
            files.check(".", "read")
        if not _is_vouched_for(entry, words[chosen:]):
            if not is_known(entry.words):
                return question
            for role, word in found:
                _check_word(role, word, files)
    except Denied:
        return question
    return None


def _is_vouched_for(entry: Command, further: Sequence[str]) -> bool:
    """An author who ends an entry with `*` may count on an operand, where none means everything."""
    return not (further or (entry.is_open and needs_operand(entry.words)))


def _check_word(role: Role, word: str, files: ProjectFiles) -> None:
    if role == "unknown":
        raise Denied("the word cannot be judged", code="not_granted")
    if role in ("read", "list", "write"):
        files.check(word, "read", tree=role != "list")
    if role == "write":
        files.check_unknown_write(word)
    # With no path at all, a runner starts from `.` too.
    if role == "test" and (path := word.partition("::")[0]) != ".":
        # A dotted name may be that of a module.
        for each in filter(None, {path, path.partition(".")[0]}):
            if "/" in each or os.path.lexists(files.place(each)):
                files.check(each, "read", tree=each == path)


def _places(word: str, files: ProjectFiles) -> Iterator[tuple[str, str]]:
    """Each part that may be a path, and where it leads. A bare name counts only if it exists."""
    pieces = [word, *re.split("[=:,@]", word), word[2:] if word.startswith("-") else ""]
    for piece in filter(None, dict.fromkeys(pieces)):
        place = os.path.join(files.cwd or "/", piece)  # noqa: PTH118 - as it is written
        if re.search("[./]", piece) or os.path.lexists(place):
            yield piece, place


def _forbidden(words: Iterable[Word], files: ProjectFiles) -> Iterator[str]:
    if not files.is_restricted:
        return
    forbids = tuple(each for each in files.scope.read.except_ if each != "/**")
    for role, word in words:
        for piece, place in _places(word, files) if role != "text" else ():
            readings = os.path.normpath(place), os.path.realpath(place)
            if any(is_forbidden(forbids, each) for each in readings):
                yield piece


def _check_protected(words: Iterable[Word], files: ProjectFiles, *, has_glob: bool) -> str | None:
    """Deny a write to a protected file or above one. Returns a question if it may be only read."""
    doubt, here = None, os.path.realpath(files.cwd or "/")
    for role, word in words:
        if role not in ("write", "unknown"):
            continue
        names = glob.glob(word, root_dir=here) if has_glob else []  # noqa: PTH207 - may be absolute
        for piece, place in (each for name in (word, *names) for each in _places(name, files)):
            is_prose = re.search(r"\s", piece) and not os.path.lexists(place)
            is_here = role == "unknown" and os.path.realpath(place) == here
            if is_prose or is_here or piece == os.devnull:
                continue
            try:
                files.check_unprotected(place)
            except Denied:
                if role == "write":
                    raise
                doubt = (
                    f"this command names {piece[:200]!r}, which is or holds a protected file. "
                    "Allow it only if it changes nothing there."
                )
    return doubt
