"""What agents wrote, without the credentials that it may hold.

Each text is treated before it is joined or cut, so that one cannot hide its neighbours.
"""

import re
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from capneg.engine import Row
from capneg_schemas.decision import Agreement, Finding, PathSet
from capneg_workers.json_logs import REDACTED, names_a_secret, redact


def origin(url: str) -> str:
    """Any other part of an endpoint may be a secret, whatever its shape."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return REDACTED
    if not (parts.scheme and re.fullmatch(r"[\w.:%-]+", host)):
        return REDACTED
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}" + ("" if port is None else f":{port}")


def safe_json(value: Any) -> Any:
    match value:
        case str():
            return redact(value)
        case list() | tuple():
            return tuple(map(safe_json, value))
        case dict():
            return {
                redact(key): REDACTED if names_a_secret(key) else safe_json(member)
                for key, member in value.items()
            }
    return value


def safe_agreement(agreed: Agreement) -> Agreement:
    def paths(given: PathSet) -> PathSet:
        return replace(given, within=safe_json(given.within), except_=safe_json(given.except_))

    scope, protocol = agreed.scope, agreed.protocol
    return replace(
        agreed,
        protocol=replace(protocol, name=redact(protocol.name)) if protocol else None,
        endpoints=tuple(dict.fromkeys(map(origin, agreed.endpoints))),
        options=safe_json(agreed.options),
        features=safe_json(agreed.features),
        tools=safe_json(agreed.tools),
        skills=safe_json(agreed.skills),
        limits={redact(key): value for key, value in agreed.limits.items()},
        scope=replace(scope, read=paths(scope.read), write=paths(scope.write)),
    )


def safe_row(row: Row) -> dict[str, str]:
    cells = {side: redact(text) for side, text in row._asdict().items()}
    if _is_secret_option(row.item):
        return dict.fromkeys(cells, REDACTED) | {"item": cells["item"]}
    return cells


def safe_finding(finding: Finding) -> dict[str, Any]:
    """Only what the page shows."""
    shown = ("severity", "code", "item", "tier", "rule", "message", "fix")
    safe = {name: safe_json(getattr(finding, name)) for name in shown}
    return safe | {"message": REDACTED, "fix": None} if _is_secret_option(finding.item) else safe


def _is_secret_option(item: str) -> bool:
    return item.startswith("option:") and names_a_secret(item.partition("=")[0])
