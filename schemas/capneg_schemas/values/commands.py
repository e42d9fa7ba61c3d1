"""One simple shell command, in the part of the language that sh, bash and zsh read alike."""

import re
from collections.abc import Iterable
from typing import Final, NamedTuple

WORD_PIECE: Final = re.compile(
    r"""
      '(?P<single>[^'\0]*)'(?!')        # zsh may read two quotes in a row as one that stays
    | "(?P<double>(?: [^"$`\\\0] | \\[^\n!\0] | \$(?=["\ ]) )*+)"
    | \\(?P<escaped>[ -/:-@\[-`{-~])
    | (?P<bare>
        (?: @\{\w+}                                  # with no comma, braces are text
          | [\w@%+=:,./-]
          | (?<=:)!
          | (?<=[\w@~^}])[~^](?=[\d~^.:;|&\s]|$)     # HEAD~2 and HEAD^, but no home and no glob
        )++
      )
    """,
    re.VERBOSE,
)
"""A part of a word that the shell takes as literal text."""

_MAX_LENGTH: Final = 65_536
_GAP: Final = re.compile(r"[ \t]*")
# Between double quotes a shell drops this backslash, and Python's shlex keeps it.
_DISPUTED: Final = re.compile(r"(?<!\\)(?:\\\\)*+\\[$`]")
# Accents, vowel signs and symbols, which are no `\w`, and mean nothing to a shell.
_NON_ASCII: Final = re.compile(r"[^\x00-\xa0\s\ud800-\udfff]+")
_GLOB: Final = re.compile(r"[*?\[\]]+")
_ASSIGNMENT: Final = re.compile(r"\w+(?:\[.*])?\+?=", re.DOTALL)
# After one of these, a further word can be an assignment or a part of a compound command.
_RESERVED: Final = frozenset(
    (
        *("case", "coproc", "do", "done", "elif", "else", "end", "esac", "fi", "for", "foreach"),
        *("function", "if", "in", "nocorrect", "repeat", "select", "then", "time", "until"),
        "while",
    )
)


class Command(NamedTuple):
    words: tuple[str, ...]
    """Those up to the first that is unknown, as a glob is."""
    is_open: bool
    """Whether unknown words follow: from a glob on, or for an entry's final `*`."""


class CommandSet:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = frozenset(map(command_entry, entries))
        self._lengths = {len(entry.words) for entry in self._entries if entry.is_open}
        self.cost = 1 + sum(self._lengths) // 32
        """About how many steps one look-up takes."""

    def includes(self, command: Command) -> bool:
        return command in self._entries or any(
            (command.words[:length], True) in self._entries for length in self._lengths
        )


def text_of_piece(piece: re.Match[str]) -> str:
    text: str = piece[piece.lastgroup or 0]
    return re.sub(r'\\([$`"\\])', r"\1", text) if piece["double"] else text


def parse_command(text: str) -> Command:
    # Bash uses two of these to mark quoted text.
    if len(text) > _MAX_LENGTH or re.search("[\0\x01\x7f]", text):
        raise ValueError("is too long for a command, or has control characters")
    words: list[str | None] = []
    position = _after_gap(text, 0)
    while position < len(text):
        word, position = _word(text, position)
        words.append(word)
        position = _after_gap(text, position)
    if not words or (name := words[0]) is None:
        raise ValueError("does not start with the name of a program")
    if _ASSIGNMENT.match(name) or name in _RESERVED:
        raise ValueError("starts with an assignment or a keyword of the shell")
    known = words[: words.index(None)] if None in words else words
    return Command(tuple(word or "" for word in known), None in words)


def command_entry(text: str) -> Command:
    if text == "*":
        return Command((), is_open=True)
    try:
        command = parse_command(text.removesuffix(" *"))
    except ValueError as error:
        raise ValueError(f"{text!r} {error}") from None
    if command.is_open:
        raise ValueError(
            f"{text!r} has a wildcard or an escaped `$`, but only a last word `*` is a wildcard; "
            "put literal text in single quotes"
        )
    return Command(command.words, text.endswith(" *"))


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _word(text: str, position: int) -> tuple[str | None, int]:
    """Its text, or None if that is unknown, and where it ends."""
    pieces, is_unknown, is_empty = [], False, True
    while position < len(text) and text[position] not in " \t":
        if found := _GLOB.match(text, position):
            is_unknown = True
        elif found := _NON_ASCII.match(text, position):
            pieces.append(found[0])
            is_empty = False
        # zsh replaces a word that starts with `=` by the path of a program.
        elif (found := WORD_PIECE.match(text, position)) and not (is_empty and found[0][0] == "="):
            pieces.append(text_of_piece(found))
            is_empty = is_empty and not pieces[-1]
            is_unknown |= bool(found["double"] and _DISPUTED.search(found[0]))
        else:
            raise ValueError(
                f"is not one simple command: at character {position + 1} it has an operator, a "
                "redirection or something that the shell expands; put literal text in single quotes"
            )
        position = found.end()
    return None if is_unknown else "".join(pieces), position
