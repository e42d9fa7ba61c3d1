"""Named commands: which of those that a `command` rule admits need no question about paths.

A statement only restricts, so it must not open a file that the question kept shut. An entry that
is spelt out is its author's choice. The words after a `*` are the model's, and what they do depends
on the program: `grep -r key` and `rm README.md` look as harmless as `pytest -q tests`. So only the
words of test runners, and of a few programs that read what they are given, are judged here.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Final

from capneg._hook.call import ToolCall
from capneg._hook.files import ProjectFiles
from capneg_schemas.documents import Access, ArgumentRule, Statement
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import is_forbidden
from capneg_schemas.values import Command, CommandSet, command_entry, parse_command

_USUAL_ARGUMENTS: Final = (
    *("command", "description", "run_in_background"),
    *("persistent", "timeout", "timeout_ms"),
)
"""Any other, such as `dangerouslyDisableSandbox`, changes what the command can do."""

_RUNNER: Final = re.compile(
    r"""
    (?: (?:uv|poetry|pdm|pipenv|hatch)\ run\ | (?:bundle|pnpm|npm)\ exec\ | (?:npx|yarn|pnpm)\  )?
    (?:\S*/)? (?:python[\d.]*\ -m\ )?
    (?: pytest | unittest | tox | nox | jest | vitest | mocha | rspec | phpunit | ctest
      | mypy | pyright | node\ --test | python[\d.]*\ manage\.py\ test | manage\.py\ test
      | (?: npm | pnpm | yarn | bun | deno | cargo | go | make | just | mvnw? | gradlew? | dotnet
          | mix | swift | bazel | rake | rails | dart | flutter | playwright
        ) (?:\ run)? \ test (?:[:-][\w:-]+)?
      | (?<=/) (?:run[_-]?)? tests? (?:\.\w+)?
    ) (?:\ .*)?
    """,
    re.VERBOSE,
)
_READERS: Final = {
    "cat": r"-[AbEnsTv]+",
    "echo": r"-n",
    "grep": r"-[EFHhIiLlcnoqRrsvwx]+|-[ABCm]\d+",
    "head": r"-[cn]?\d*",
    "ls": r"-[1AFSadhlrt]+",
    "tail": r"-[cn]?\d*",
    "wc": r"-[Lclmw]+",
}
"""With the flags that make each read no more than its operands."""

_FLAG: Final = re.compile(r"--?([A-Za-z0-9][\w.-]*)?")
_PLAIN: Final = re.compile(r"(?![+-])[\w./+-]+|no:\w+")
_NO_PATH: Final = re.compile(r"\d+(\.\d+)?[ms]?|(?i:debug|info|warning|error|true|false)")
_SELECTS_TESTS: Final = re.compile(r"-[gkmt]|--?(run|skip|grep|filter|testNamePattern)")
_WRITES_NO_VALUE: Final = re.compile(
    r"-[A-Za-z]\d*|-[qsvx]+|--|--(cov|deselect|ignore|verbose|quiet|exitfirst|lf|ff|co|no-[\w-]+)"
)
_NAMES_OUTPUT: Final = re.compile(r"(?i)^-o$|out|xml|html|json|log|te?mp|dir|file|path|cache")


def check_named(call: ToolCall, statements: Iterable[Statement], files: ProjectFiles) -> bool:
    """Whether the call, which has passed the statements, needs no question. Raises `Denied`."""
    rules = (each.get("command") for each in statements)
    parts = (part for rule in rules if isinstance(rule, ArgumentRule) for part in rule.parts)
    entries = [entry for part in parts for entry in part.command or ()]
    if not (entries and isinstance(text := call.arguments.get("command"), str)):
        return False
    command = parse_command(text)
    matching = (command_entry(entry) for entry in entries if CommandSet([entry]).includes(command))
    entry = max(matching, key=lambda each: (not each.is_open, len(each.words)))
    further = command.words[len(entry.words) :]
    if forbidden := next(_forbidden(further, files), None):
        problem = f"the grant does not cover this command: {forbidden[:200]!r} is forbidden"
        raise Denied(problem, code="not_granted")
    is_usual = all(name in _USUAL_ARGUMENTS or not value for name, value in call.arguments.items())
    if command.is_open or not is_usual or any(_forbidden(entry.words, files)):
        return False
    try:
        if os.path.realpath(files.place(".")) != os.path.realpath(files.project or ""):
            files.check(".", "read")
        return not entry.is_open or _is_harmless(entry, command, files)
    except Denied:
        return False


def _forbidden(words: Iterable[str], files: ProjectFiles) -> Iterator[str]:
    """A bare name counts only if there is such a file."""
    forbids = tuple(each for each in files.scope.read.except_ if each != "/**")
    for before, word in pairwise(("", *words)):
        if _SELECTS_TESTS.fullmatch(before) and not re.search("[./]", word):
            continue
        pieces = [word, *re.split("[=:,@]", word), word[2:] if word.startswith("-") else ""]
        for piece in filter(None, pieces):
            place = os.path.join(files.cwd or "/", piece)  # noqa: PTH118 - as it is written
            readings = os.path.normpath(place), os.path.realpath(place)
            is_path = re.search("[./]", piece) or os.path.lexists(place)
            if is_path and any(is_forbidden(forbids, each) for each in readings):
                yield piece


def _is_harmless(entry: Command, command: Command, files: ProjectFiles) -> bool:
    """A path that is not granted raises `Denied`."""
    if _RUNNER.fullmatch(" ".join(entry.words)):
        words = pairwise(command.words[len(entry.words) - 1 :])
        return all(_suits_a_runner(before, word, files) for before, word in words)
    is_reader = bool(entry.words) and entry.words[0] in _READERS
    return is_reader and _suits_a_reader(command.words[0], command.words[1:], files)


def _suits_a_runner(before: str, word: str, files: ProjectFiles) -> bool:
    if word.startswith("-"):
        flag, _, value = word.partition("=")
        if not flag.startswith("--"):
            # A short flag's value may be joined to it, after any number of others.
            tails = (flag[start:] for start in range(2, len(flag)))
            if "." in flag or any(os.path.lexists(files.place(each)) for each in tails):
                return False
        return bool(_FLAG.fullmatch(flag)) and (not value or _suits_as_value(flag, value, files))
    return _suits_as_value(before if _FLAG.fullmatch(before) else "", word, files)


def _suits_as_value(flag: str, word: str, files: ProjectFiles) -> bool:
    """`flag` is the one before the word, if any. Nothing says whether that takes a value."""
    if _SELECTS_TESTS.fullmatch(flag) and not re.search("[./]", word):
        # To some runners, the other flags are switches.
        may_be_path = flag != "-k" and os.path.lexists(files.place(word))
        return not may_be_path or _is_granted(word, "read", files)
    path = word.partition("::")[0]
    if not _PLAIN.fullmatch(path):
        return False
    # A dotted name may be that of a module.
    if (package := path.partition(".")[0]) and os.path.lexists(files.place(package)):
        files.check(package, "read")
    if _NO_PATH.fullmatch(path) and not os.path.lexists(files.place(path)):
        return True
    names_output = bool(_NAMES_OUTPUT.search(flag))
    is_input = not flag or (flag != "-o" and _WRITES_NO_VALUE.fullmatch(flag))
    if not (re.search("[./]", path) or os.path.lexists(files.place(path))):
        return bool(is_input) or not names_output or _is_granted(path, "write", files)
    if not is_input:
        return _is_granted(path, "write", files)
    # With no path at all, a runner starts from there too.
    return path == "." or _is_granted(path, "read", files)


def _suits_a_reader(program: str, words: Sequence[str], files: ProjectFiles) -> bool:
    flags = [word for word in words if word.startswith("-")]
    operands = [word for word in words if not word.startswith("-")]
    if not all(re.fullmatch(_READERS[program], flag) for flag in flags):
        return False
    if program == "echo":
        return True
    if program == "grep":
        operands = operands[1:]
    for path in operands or ["."]:
        files.check(path, "read", tree=program != "ls")
    return True


def _is_granted(path: str, access: Access, files: ProjectFiles) -> bool:
    try:
        files.check(path, "read", tree=True)
        if access == "write":
            files.check_unknown_write(path)
    except Denied:
        return False
    return True
