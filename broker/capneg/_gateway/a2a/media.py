"""Media types as features, each with one spelling, so that no alias gets round a policy's deny."""

from collections.abc import Collection, Iterable
from typing import Any, Final

from capneg._readers import camel_case
from capneg_schemas.decision import Agreement

TEXT: Final = "text/plain"
JSON: Final = "application/json"
BYTES: Final = "application/octet-stream"

CONTENTS: Final = {"text": "text", "data": "data", "file": "file", "raw": "file", "url": "file"}
"""The kind of a part, by the member that holds its content."""

_ALIASES: Final = {"text": TEXT, "json": JSON, "data": JSON, "file": BYTES, "*": "*/*"}
_COMMON: Final = (
    *(TEXT, "text/csv", "text/html", "text/markdown"),
    *(JSON, BYTES, "application/pdf", "application/xml"),
    *("image/gif", "image/jpeg", "image/png", "image/webp"),
    *("audio/mpeg", "audio/ogg", "audio/wav", "video/mp4", "video/webm"),
)


def media_type(label: str) -> str:
    bare = label.partition(";")[0].strip().lower()
    return _ALIASES.get(bare, bare)


def types_of(part: object) -> list[str]:
    """A part's media types, by its labels or else its kind. A well-formed part has exactly one."""
    members = members_of(part)
    labels = members.get("mediaType"), members_of(members.get("file")).get("mimeType")
    kinds = [kind for key, kind in CONTENTS.items() if key in members]
    return [media_type(str(each)) for each in [*filter(None, labels)] or kinds or ["file"]]


def matching(label: str, types: Iterable[str]) -> list[str]:
    """Those of the types that a label stands for. It may be a range, such as `image/*`."""
    wanted = media_type(label)
    return [each for each in types if wanted in (each, "*/*", each.partition("/")[0] + "/*")]


def offered_types(modes: Iterable[object]) -> list[str]:
    """A feature has no wildcard, so a range is offered as the common types within it."""
    labels = (media_type(mode) for mode in modes if isinstance(mode, str))
    found = (matching(label, _COMMON) if "*" in label else [label] for label in labels if label)
    return list(dict.fromkeys(each for types in found for each in types))


def outputs_in(features: Iterable[str]) -> list[str]:
    return [each.removeprefix("output:") for each in features if each.startswith("output:")]


def granted_outputs(agreed: Agreement) -> list[str]:
    """A grant that names no type gets plain text, which is what a card with no modes has."""
    return outputs_in(agreed.features) or [TEXT]


def admits_bare_text(granted: Collection[str], offered: Collection[str]) -> bool:
    """Whether a text part with no label passes. It is of whichever type the agent writes as text.

    An agent that offers no such type still has to say how its task is going.
    """
    if matching("text/*", granted):
        return True
    written = matching("text/*", offered) or [t for t in offered if t.endswith(("json", "xml"))]
    return not written or any(each in granted for each in written)


def is_bare_text(part: object) -> bool:
    members = members_of(part)
    return members.keys() & CONTENTS.keys() == {"text"} and not members.get("mediaType")


def members_of(value: object) -> dict[str, Any]:
    """The members of an object in an agent's reply, in camelCase and without the null ones."""
    stated = value.items() if isinstance(value, dict) else ()
    return {camel_case(key): member for key, member in stated if member is not None}
