"""`capneg bench`. `runner` runs the parts, each of which measures one subject on a `harness`.

This module has only their names, as `capneg --help` loads it.
"""

from typing import Final

USUAL_PARTS: Final = ("negotiation", "pinned", "revocation", "storms", "checks", "gateway")
PARTS: Final = (
    *USUAL_PARTS,
    *("scale", "memory", "workers", "clusters"),
    *("calls", "growth", "manifests", "startup", "replay"),
)
