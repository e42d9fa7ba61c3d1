"""Check what a program hands to its agent."""

import marshal
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final, TypeVar

from capneg_schemas.documents import Descriptor, Request, check_author, convert
from capneg_schemas.encoding import Canonical, canonical
from capneg_schemas.errors import InvalidInput
from capneg_schemas.wire import ID, MAX_REASON_LENGTH, MAX_TIMEOUT_SECONDS

_Document = TypeVar("_Document", Descriptor, Request)

_MOST_REQUESTS: Final = 256
_LARGEST_REMEMBERED: Final = 16 << 10


def own_document(data: Mapping[str, Any], kind: type[_Document], name: str) -> Canonical[_Document]:
    """Check a document, and that its `agent` is `name` or left out."""
    if isinstance(data, Mapping):
        data = {"agent": name, **data}
    document = convert(data, kind, kind.__name__.lower())
    check_author(document, name)
    return canonical(document)


def own_request(data: Mapping[str, Any], name: str) -> bytes:
    """The JSON of `own_document`, remembered, as most programs repeat a few requests."""
    try:
        # Unlike JSON, it keeps types apart, and refuses their subclasses.
        exact = marshal.dumps(data)  # type: ignore[arg-type]
    except ValueError:
        exact = b""
    if 0 < len(exact) <= _LARGEST_REMEMBERED:
        return _remembered_request(exact, name)
    return own_document(data, Request, name).json


@lru_cache(maxsize=_MOST_REQUESTS)
def _remembered_request(exact: bytes, name: str) -> bytes:
    return own_document(marshal.loads(exact), Request, name).json


def check_timeout(timeout: float, field: str = "timeout") -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= MAX_TIMEOUT_SECONDS:
        problem = f"must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds"
        raise InvalidInput(problem, field=field)
    return timeout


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
