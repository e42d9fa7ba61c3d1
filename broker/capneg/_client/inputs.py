"""Check what a program hands to its agent."""

import marshal
import re
from collections.abc import Mapping
from typing import Any, Final, TypeVar

from capneg_schemas.canonical import Canonical, canonical
from capneg_schemas.convert import convert
from capneg_schemas.documents import Descriptor, Request, check_author
from capneg_schemas.errors import InvalidInput
from capneg_schemas.kept import Bounded
from capneg_schemas.messages import ID, MAX_REASON_LENGTH

_Document = TypeVar("_Document", Descriptor, Request)

_MOST_KEPT: Final = 256
_LARGEST_KEPT: Final = 16 << 10
_recent: Bounded[tuple[type, str, bytes], Canonical[Any]] = Bounded(_MOST_KEPT)


def own_document(data: Mapping[str, Any], kind: type[_Document], name: str) -> Canonical[_Document]:
    # marshal takes only the built-in types, and tells each from all others.
    try:
        spelling = marshal.dumps(data)  # type: ignore[arg-type]
    except ValueError:
        return _own_document(data, kind, name)
    if known := _recent.get((kind, name, spelling)):
        return known
    document = _own_document(data, kind, name)
    if len(spelling) + len(document.json) <= _LARGEST_KEPT:
        _recent.keep((kind, name, spelling), document, 1)
    return document


def _own_document(
    data: Mapping[str, Any], kind: type[_Document], name: str
) -> Canonical[_Document]:
    document = convert(data, kind, kind.__name__.lower())
    check_author(document, name)
    return canonical(document)


def check_texts(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, str):
            raise InvalidInput(f"expected text, got {type(value).__name__}", field=name)


def check_reason(reason: object) -> str:
    text = convert(reason, str, "reason")
    if len(text) > MAX_REASON_LENGTH:
        raise InvalidInput(f"is longer than {MAX_REASON_LENGTH} characters", field="reason")
    return text


def check_grant_id(grant_id: object) -> str:
    if not (isinstance(grant_id, str) and re.fullmatch(ID, grant_id)):
        raise InvalidInput("is not a grant's id, which is 32 hexadecimal digits", field="grant")
    return grant_id
