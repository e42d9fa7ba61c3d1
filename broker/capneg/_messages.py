"""Text for people. `logging` is slow to import, so it loads with the first warning."""

from collections.abc import Callable
from typing import Final

before_warning: Final[set[Callable[[], None]]] = set()
"""Callbacks that set `logging` up. A command adds one, to be run only if there is a warning."""


def warn(source: str, text: str) -> None:
    import logging

    while before_warning:
        before_warning.pop()()
    logging.getLogger("capneg").warning("%s: %s", source, printable(text))


def printable(text: str) -> str:
    """Escape every character that a terminal might act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
