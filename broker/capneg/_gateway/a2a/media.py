"""Media types as features, each with one spelling, so that no alias gets round a policy's deny."""

from collections.abc import Iterable
from typing import Final

TEXT: Final = "text/plain"
JSON: Final = "application/json"
BYTES: Final = "application/octet-stream"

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


def matching(label: str, types: Iterable[str]) -> list[str]:
    """Those of the types that a label stands for. It may be a range, such as `image/*`."""
    wanted = media_type(label)
    return [each for each in types if wanted in (each, "*/*", each.partition("/")[0] + "/*")]


def offered_types(modes: Iterable[object]) -> list[str]:
    """A feature has no wildcard, so a range is offered as the common types within it."""
    labels = (media_type(mode) for mode in modes if isinstance(mode, str))
    found = (matching(label, _COMMON) if "*" in label else [label] for label in labels if label)
    return list(dict.fromkeys(each for types in found for each in types))
