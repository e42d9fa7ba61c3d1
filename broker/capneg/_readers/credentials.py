"""Read a `.creds` file, or the same JSON from the environment."""

import os
from typing import Final, TypeVar

from capneg._readers.files import read_text
from capneg_schemas.credentials import Credentials
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput

VARIABLE: Final = "CAPNEG_CREDS"

T = TypeVar("T", bound=Credentials)


class _AnyKind(Stored, frozen=True):
    kind: str


def read_credentials(where: str | os.PathLike[str] | None, kind: type[T]) -> T:
    """`where` is a path or the file's content. None stands for the environment's."""
    where = where or os.environ.get(VARIABLE)
    if not where:
        raise InvalidInput(f"no credentials: name a .creds file, or set {VARIABLE}")
    if isinstance(where, str) and '"' in where:
        text, source = where, "the credentials"
    else:
        text, source = read_text(where)
    found, needed = decode_stored(text, _AnyKind, source).kind, kind.__struct_config__.tag
    if found != needed:
        problem = f"is {found[:20]!r}, but this takes the credentials of kind {needed!r}"
        raise InvalidInput(problem, source=source, field="kind")
    return decode_stored(text, kind, source)
