"""Check what a program hands to its agent."""

import marshal
import re
from collections.abc import Mapping
from typing import Any, Final, TypeVar

from capneg_schemas.documents import Descriptor, Request, check_author, convert
from capneg_schemas.encoding import Canonical, canonical
from capneg_schemas.errors import InvalidInput
from capneg_schemas.memo import Memo
from capneg_schemas.wire import ID, MAX_REASON_LENGTH, MAX_TIMEOUT_SECONDS

_Document = TypeVar("_Document", Descriptor, Request)

_REQUESTS: Final = Memo[tuple[str, bytes], bytes](2 << 20)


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
        # Unlike JSON, it keeps types apart, and refuses a mapping that could hide its state.
        key = name, marshal.dumps(data)  # type: ignore[arg-type]
    except ValueError:
        return own_document(data, Request, name).json
    if (known := _REQUESTS.get(key)) is None:
        known = own_document(data, Request, name).json
        # Not so for numpy's numbers and texts, which it writes as mere bytes.
        if marshal.loads(key[1]) == data:
            _REQUESTS.keep(key, known, len(key[1]) + len(known))
    return known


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
