"""The credentials for a server that a command calls."""

import os
import re
from collections.abc import Iterable
from typing import Final

from capneg._readers.files import read_text
from capneg_schemas.errors import InvalidInput

_HEADER: Final = re.compile(r"([\w!#$%&'*+.^`|~-]+):([\t -~]*)", re.ASCII)


def headers(flags: Iterable[str] = (), path: str | None = None) -> dict[str, str]:
    """From CAPNEG_HEADERS, a file and flags. The later one counts."""
    written = [os.environ.get("CAPNEG_HEADERS", ""), read_text(path)[0] if path else ""]
    lines = filter(str.strip, "\n".join(written).splitlines())
    found = {}
    for line in (*lines, *flags):
        header = _HEADER.fullmatch(line.strip())
        if not header:
            # The line is not quoted: it is likely to hold a secret.
            raise InvalidInput("a header is not 'NAME: VALUE' in ASCII", code="usage")
        found[header[1].lower()] = header[2].strip()
    return found
