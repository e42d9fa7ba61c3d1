"""The parts of `capneg bench`. Each is a module of that name, whose `measure` `runner` calls.

This module has only their names, as `capneg --help` loads it.
"""

from typing import Final

USUAL_PARTS: Final = ("negotiation", "pinned", "revocation", "storms", "checks", "gateway")
PARTS: Final = (
    *USUAL_PARTS,
    *("scale", "memory", "workers", "clusters"),
    *("calls", "growth", "manifests", "startup", "replay"),
)
