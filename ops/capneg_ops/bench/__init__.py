"""The parts of `capneg bench`. Each is a module of that name, imported only when it runs."""

from typing import Final

USUAL_PARTS: Final = (
    "negotiation",
    "checks",
    "gateway",
    "revocation",
    "storms",
    "growth",
    "manifests",
    "startup",
)
LONG_PARTS: Final = ("workers", "memory", "scale", "replay")
PARTS: Final = (*USUAL_PARTS, *LONG_PARTS)
