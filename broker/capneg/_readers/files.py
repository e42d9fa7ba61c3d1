"""Get a file's text, whichever way an editor encoded it."""

import codecs
import os
import sys
from pathlib import Path
from typing import Final

from capneg_schemas.errors import InvalidInput

MAX_FILE_SIZE: Final = 32 * 1024 * 1024

# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS: Final = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_text(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The text, and the name to give it in messages. `-` is standard input."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"expected a file's path, got {type(path).__name__}", field="path")
    source = "standard input" if path == "-" else os.fspath(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_FILE_SIZE + 1) if sys.stdin else b""
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_SIZE + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"cannot be read: {cause}", source=source) from None
    return decode(data, source), source


def check_size(size: int, source: str) -> None:
    if size > MAX_FILE_SIZE:
        raise InvalidInput(f"is larger than {MAX_FILE_SIZE >> 20} MiB", source=source)


def decode(data: bytes, source: str) -> str:
    check_size(len(data), source)
    encoding = encoding_of(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"line {line}: not valid {encoding.upper()}; save the file as UTF-8"
        raise InvalidInput(problem, source=source) from None


def encoding_of(data: bytes) -> str:
    # With no mark, UTF-16 shows in the zero half of its first characters, which are ASCII.
    zeros = "".join("x" if byte else "0" for byte in data[:4])
    unmarked = {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8")
    return next((name for marks, name in _MARKS.items() if data.startswith(marks)), unmarked)
