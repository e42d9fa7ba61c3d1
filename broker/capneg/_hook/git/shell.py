r"""The part of the shell's language that `bash:git` reads. Bash and zsh read it alike.

    script   = pipeline { ("&&" | "||" | ";" | newline) pipeline }
    pipeline = command { "|" command }
    command  = { word | redirection | here-document }

A word is literal text, bare or quoted, or `"$(cat <<'END' ... END\n)"`. Nothing else is expanded
but a `FOLDER/*.EXT` for `git add`, and a redirection leads only to /dev/null or from one output to
the other. A comment may end a line.
"""

import os
import re
import shutil
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from capneg_schemas.errors import Denied
from capneg_schemas.values import WORD_PIECE, text_of_piece

SUBSTITUTED: Final = "\0"
"""Stands in a word for the text of `"$(cat <<'END' ...)"`, which shells do not all keep exactly."""

_MAX_LENGTH: Final = 65_536
_WORD_ENDS: Final = r"(?=[ \t\n;|&]|\Z)"
_HERE: Final = r"""<<[ ]*(?P<quote>['"]?)(?P<end>[A-Za-z_][A-Za-z0-9_]*)(?P=quote)"""
_GAP: Final = re.compile(r"(?:[ \t]+(?:\\\n)?)*")
_OPERATOR: Final = re.compile(r"&&|\|\||;|\n|\|")
_REDIRECTION: Final = re.compile(rf"(?:2>&1|1?>&2|(?:[12]?>|<)[ ]*/dev/null){_WORD_ENDS}")
_HERE_DOCUMENT: Final = re.compile(_HERE + _WORD_ENDS)
_SUBSTITUTION: Final = re.compile(rf'"\$\([ ]*cat[ ]*{_HERE}[ ]*\n')
_SUBSTITUTION_END: Final = re.compile(r'[ \t\n]*\)"')
_COMMENT: Final = re.compile(r"#[^\n]*")
# Each name that it expands to is in that folder, and none is `..`, a flag or pathspec magic.
_FILES_IN_A_FOLDER: Final = re.compile(rf"(?:[\w.][\w.-]*/)+(?:\w[\w.-]*)?\*[\w.-]*{_WORD_ENDS}")
# Before version 4, bash looks for the closing bracket with no regard for the here-document.
# The bash 3.2 of macOS can thus run part of a commit message as commands.
_SAFE_IN_OLD_BASH: Final = re.compile(r"""(?:[^"'`$\\()]|\(#?[^"'`$\\()#\n]*\))*+""")
_OLDEST_SOUND_BASH: Final = (4, 4)


@dataclass
class Simple:
    words: list[str] = field(default_factory=list)
    has_here_document: bool = False


class Pipeline(NamedTuple):
    joint: str
    """What joins it to the one before: `&&`, `||` or `;`."""
    commands: list[Simple]


def refusal(problem: str) -> Denied:
    return Denied(f"bash:git {problem}", code="bad_command")


def read_script(text: str) -> list[Pipeline]:
    if len(text) > _MAX_LENGTH:
        raise refusal("takes no command of this length")
    # Bash uses two of these to mark quoted text, and loses track of them in a substitution.
    if re.search("[\0\x01\x7f]", text):
        raise refusal("takes no control characters")
    return _Reader(text).script()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._announced: re.Match[str] | None = None
        """The here-document whose text starts on the next line."""

    def script(self) -> list[Pipeline]:
        pipelines: list[Pipeline] = []
        joint = ";"
        while True:
            command = self._command()
            operator = self._take(_OPERATOR)
            if operator is None and self._position < len(self._text):
                raise self._stuck()
            if command.words and joint == "|":
                pipelines[-1].commands.append(command)
            elif command.words:
                pipelines.append(Pipeline(joint, [command]))
            elif operator[0] != "\n" if operator else joint != ";" or not pipelines:
                raise refusal("needs a command on both sides of each `&&`, `||` and `|`")
            if self._announced and (operator is None or operator[0] == "\n"):
                self._here_text(self._announced)
                self._announced = None
            if operator is None:
                return pipelines
            if command.words:
                joint = ";" if operator[0] == "\n" else operator[0]

    def _command(self) -> Simple:
        command = Simple()
        while True:
            self._take(_GAP)
            self._take(_COMMENT)
            # After the command's name only, so that none is made of redirections alone.
            if command.words and self._take(_REDIRECTION):
                continue
            if command.words and not self._announced and (here := self._take(_HERE_DOCUMENT)):
                self._announced, command.has_here_document = here, True
            elif command.words[:2] == ["git", "add"] and (glob := self._take(_FILES_IN_A_FOLDER)):
                command.words.append(glob[0])
            elif (word := self._word()) is not None:
                command.words.append(word)
            else:
                return command

    def _word(self) -> str | None:
        start, word = self._position, ""
        while True:
            if here := self._take(_SUBSTITUTION):
                _check_substituted(self._here_text(here), here["end"])
                if not self._take(_SUBSTITUTION_END):
                    raise self._stuck()
                word += SUBSTITUTED
            elif piece := self._take(WORD_PIECE):
                if not word and piece[0].startswith("="):
                    # zsh would replace it with the path of a program.
                    raise refusal("takes no word that starts with '='")
                word += text_of_piece(piece)
            elif self._position == start:
                return None
            elif re.compile(_WORD_ENDS).match(self._text, self._position):
                return word
            else:
                raise self._stuck()

    def _here_text(self, here: re.Match[str]) -> str:
        """Take the lines up to the one that ends the here-document."""
        ending = re.compile(rf"^{here['end']}(\n|\Z)", re.MULTILINE)
        if (end := ending.search(self._text, self._position)) is None:
            raise refusal(f"finds no line with {here['end'][:40]} alone, to end the here-document")
        text, self._position = self._text[self._position : end.start()], end.end()
        if not here["quote"] and re.search(r"[$`\\]", text):
            raise refusal(f"expands nothing in a here-document; write <<'{here['end'][:40]}'")
        return text

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._position):
            # Shells differ on where the text of a here-document would then start.
            if self._announced and "\n" in found[0] and pattern is not _OPERATOR:
                raise refusal("needs the text of a here-document on the line after its `<<`")
            self._position = found.end()
        return found

    def _stuck(self) -> Denied:
        return refusal(
            f"stops at {self._text[self._position :][:20]!r}: it expands nothing, and redirects "
            "only with 2>&1 or to /dev/null; put literal text, and a glob for git, in single quotes"
        )


def _check_substituted(text: str, end: str) -> None:
    """Refuse a text after which the shell could leave the substitution early, and run the rest."""
    # Inside one, bash also ends the text at `END)`, and some versions join lines at a backslash.
    joined = text.replace("\\\n", "")
    early = re.compile(rf"^{end}(.*\)|$)", re.MULTILINE)
    if early.search(text) or early.search(joined) or text.endswith("\\\n"):
        cause = "bash could end this here-document at another line"
    elif not _SAFE_IN_OLD_BASH.fullmatch(text) and _may_be_old_bash():
        cause = "this machine's bash is too old to read quotes and brackets inside `$(…)`"
    else:
        return
    raise refusal(f"cannot take the message so, as {cause}; use `git commit -F - <<'{end}'`")


def _may_be_old_bash() -> bool:
    """Claude Code takes the bash or zsh that one of two variables names, or else seeks one."""
    import subprocess  # On use: few messages need it.

    named = (os.environ.get(name, "") for name in ("CLAUDE_CODE_SHELL", "SHELL"))
    chosen = [shutil.which(each) for each in named if re.search("bash|zsh", each)]
    sought = map(shutil.which, ("bash", "/bin/bash", "/usr/bin/bash"))
    for shell in filter(None, [next(filter(None, chosen), None)] if any(chosen) else sought):
        try:
            said = subprocess.run([shell, "--version"], capture_output=True, timeout=5, check=True)
        except (OSError, subprocess.SubprocessError):
            return True
        version = re.search(rb"(\d+)\.(\d+)", said.stdout)
        is_sound = version and (int(version[1]), int(version[2])) >= _OLDEST_SOUND_BASH
        if not (said.stdout.startswith(b"zsh") or is_sound):
            return True
    return False
