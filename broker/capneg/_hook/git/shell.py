"""Split a command into words, if bash and zsh would do nothing to it but remove its quotes."""

import re
from typing import Final

from capneg_schemas.errors import Denied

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


def split(command: str) -> list[str]:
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
