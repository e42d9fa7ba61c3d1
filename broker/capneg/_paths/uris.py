"""The file that the URI of a resource names."""

import re

from capneg_schemas.errors import Denied


def file_path(uri: str) -> str | None:
    """The path that the URI names, still percent-encoded. None if it has another scheme."""
    # URL parsers drop blanks and control characters before they read the scheme.
    bare = re.sub(r"[\0- ]", "", uri)
    if re.match(r"(?!file:)[a-z][a-z0-9+.-]*:", bare, re.IGNORECASE | re.ASCII):
        return None
    found = re.fullmatch(r"file://(?:localhost)?(/(?!/)[^\0-\x1f?#\\]*)(?<! )", uri, re.IGNORECASE)
    if found is None:
        problem = f"the resource {uri[:200]!r} cannot be checked: it is no plain file:/// URI"
        raise Denied(problem, code="bad_path")
    return found[1]
