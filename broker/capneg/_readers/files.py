"""Get a file's text, whichever way an editor encoded it."""

import json
import os
import sys
from pathlib import Path
from typing import Any, Final

from capneg_schemas.errors import InvalidInput

MAX_FILE_SIZE: Final = 32 * 1024 * 1024

_STREAM_CODECS: Final = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]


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
    """The text of UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    check_size(len(data), source)
    try:
        text: str = json.loads(data, cls=_Unparsed)
        text.encode()  # `json` lets lone surrogates through.
    except UnicodeDecodeError as error:
        line, encoding = error.object.count(b"\n", 0, error.start) + 1, error.encoding.upper()
        problem = f"line {line}: not valid {encoding}"
    except UnicodeEncodeError as error:
        line = error.object.count("\n", 0, error.start) + 1
        problem = f"line {line}: not valid Unicode"
    else:
        return text.lstrip("\ufeff")
    raise InvalidInput(f"{problem}; save the file as UTF-8", source=source)


class _Unparsed(json.JSONDecoder):
    """Makes `json.loads` return the text that it decodes from bytes, whatever its syntax."""

    def decode(self, s: str, *_: Any) -> str:
        return s


def encoding_of(start: bytes) -> str:
    """The codec for a file too large for `decode`, from opening bytes that spell ASCII text."""
    from charset_normalizer import from_bytes  # Slow to import, and few commands need it.

    found = from_bytes(start, cp_isolation=_STREAM_CODECS).best()
    return found.encoding if found else "utf_8"
