"""Parse a command for `bash:git`, which admits only the subcommands and flags listed here.

None of them runs a program, reaches a network, names a file to read or write, or moves git to
another repository. A flag that ends in `=` needs a value, and one in `=?` may have one attached.
"""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from capneg_schemas.errors import Denied

_DIFF: Final = """
    -p --patch -s --no-patch --stat --shortstat --numstat --summary --name-only --name-status
    --check -w -b --ignore-all-space --no-color --no-ext-diff --no-textconv --no-renames
    --word-diff --diff-filter= --unified=? -U=?
"""
_FORMAT: Final = "--oneline --abbrev-commit --decorate --no-decorate --date= --format=? --pretty=?"
_WALK: Final = """
    -n= --max-count= --skip= --since= --until= --author= --grep= -S= -G= -i --all --graph
    --reverse --first-parent --merges --no-merges
"""
_LISTED: Final = {
    "add": "-A --all -u --update -N --intent-to-add -n --dry-run -v --verbose",
    "blame": "-L= -w -s -e --porcelain",
    "branch": "--show-current -a --all -r --remotes -v -d --delete -D",
    "checkout": "-b= -q --quiet",
    "commit": "-m= --message= -a --all --amend --no-edit --allow-empty -s --signoff -q --quiet",
    "diff": f"{_DIFF} --cached --staged --quiet --exit-code",
    "grep": "-e= -n -i -w -v -l -L -c -E -F -I -A= -B= -C= --cached",
    "log": f"{_DIFF} {_FORMAT} {_WALK}",
    "ls-files": "-c --cached -m --modified -d --deleted -o --others --exclude-standard",
    "mv": "-v --verbose",
    "reset": "--soft --mixed -q --quiet",
    "restore": "--source= -S --staged -W --worktree -q --quiet",
    "rev-parse": "--abbrev-ref --short --verify --show-toplevel --is-inside-work-tree",
    "rm": "-r -f --force --cached -q --quiet",
    "show": f"{_DIFF} {_FORMAT}",
    "status": "-s --short -b --branch --porcelain=? -u=? --untracked-files=?",
    "switch": "-c= --create= --detach -q --quiet",
}
FLAGS: Final = {name: frozenset(flags.split()) for name, flags in _LISTED.items()}

_MAX_LENGTH: Final = 65_536
_PIECE: Final = re.compile(
    r"""
      (?P<gap>[ \t]+)
    | '(?P<single>[^'\0]*)'(?!')        # zsh may read two quotes in a row as one that stays
    | "(?P<double>[^"$`\\\0]*)"
    | (?P<bare>
        (?: [\w@%+=:,./-]
          | (?<=[\w@~^])[~^](?=[\d~^.: \t]|$)    # HEAD~2 and HEAD^, but no home and no glob
        )+
      )
    """,
    re.VERBOSE,
)


class Command(NamedTuple):
    name: str
    words: list[str]
    flags: dict[str, list[str]]
    operands: list[str]
    paths: list[str] | None
    """What follows `--`, if that is there."""

    def has(self, *flags: str) -> bool:
        return any(flag in self.flags for flag in flags)


def refusal(problem: str) -> Denied:
    return Denied(f"bash:git {problem}", code="bad_command")


def split(command: str) -> list[str]:
    """The command's words. Refused if bash or zsh would do more to it than remove quotes."""
    text = command.strip(" \t\n")
    if len(text) > _MAX_LENGTH:
        raise Denied("bash:git takes no command of this length", code="bad_command")
    words, position = [""], 0
    while position < len(text):
        piece = _PIECE.match(text, position)
        if piece is None or piece.lastgroup is None:
            problem = (
                f"bash:git takes one plain command, and stops at {text[position:][:20]!r}: nothing "
                "is chained, piped, redirected or expanded; put literal text in single quotes"
            )
            raise Denied(problem, code="bad_command")
        if piece.lastgroup == "gap":
            words.append("")
        elif not words[-1] and text[position] == "=":
            # zsh would replace it with the path of a program.
            raise Denied("bash:git takes no word that starts with '='", code="bad_command")
        else:
            words[-1] += piece[piece.lastgroup]
        position = piece.end()
    return words


def parse(words: list[str]) -> Command:
    if words[0] != "git":
        raise refusal("runs only git, with nothing before it")
    name, *rest = (words[2:] if words[1:2] == ["--no-pager"] else words[1:]) or [""]
    if name not in FLAGS:
        raise refusal(f"does not admit `git {name[:40]}`; it admits: {', '.join(FLAGS)}")
    cut = rest.index("--") if "--" in rest else None
    command = Command(name, rest, {}, [], None if cut is None else rest[cut + 1 :])
    waiting = iter(rest[:cut])
    for word in waiting:
        if not word.startswith("-"):
            command.operands.append(word)
        elif name == "grep" and command.operands:
            # From its first operand on, git grep takes each word for a revision or a path.
            raise refusal("takes the flags of git grep before its pattern")
        elif not (name == "log" and re.fullmatch("-[0-9]+", word)):
            for flag, value in _flags(name, word, waiting):
                command.flags.setdefault(flag, []).append(value)
    formats = command.flags.get("--format", []) + command.flags.get("--pretty", [])
    if any(re.search("%[-+ ]?G", each) for each in formats):
        raise refusal("does not admit a format that runs gpg")
    return command


def _flags(name: str, word: str, waiting: Iterator[str]) -> Iterator[tuple[str, str]]:
    listed = FLAGS[name]
    while True:
        if word.startswith("--"):
            flag, equals, rest = word.partition("=")
        else:
            flag, equals, rest = word[:2], "", word[2:]
        if f"{flag}=" in listed:
            yield flag, rest if rest or equals else _value(flag, waiting)
        elif f"{flag}=?" in listed:
            yield flag, rest
        elif flag in listed and not equals and "=" not in flag:
            yield flag, ""
            if rest and not rest.startswith("-"):
                word = f"-{rest}"
                continue
            if rest:
                raise refusal(f"does not admit {word[:40]!r}")
        else:
            admitted = " ".join(sorted(each.rstrip("=?") for each in listed))
            raise refusal(f"does not admit `git {name} {word[:40]}`; it admits: {admitted}")
        return


def _value(flag: str, waiting: Iterator[str]) -> str:
    value = next(waiting, None)
    # Some of git's parsers look for their flags before they see that one is a value.
    if value is None or (value.startswith("-") and flag not in ("-m", "--message", "-e")):
        raise refusal(f"needs a value after {flag}, and one that does not start with '-'")
    return value
