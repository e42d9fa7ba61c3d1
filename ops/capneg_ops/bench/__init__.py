"""`capneg bench`. `runner` runs the parts, each of which measures one subject on a `harness`.

This module has only their names, as `capneg --help` loads it.
"""

from typing import Final

USUAL_PARTS: Final = (
    "negotiation",
    "checks",
    "calls",
    "budgets",
    "gateway",
    "revocation",
    "storms",
    "growth",
    "manifests",
    "startup",
)
LONG_PARTS: Final = ("workers", "memory", "scale", "replay")
PARTS: Final = (*USUAL_PARTS, *LONG_PARTS)
