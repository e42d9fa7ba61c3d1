"""Negotiate what one agent may do with another, and hold the result as a signed grant.

The names in `__all__` are the whole public interface.
"""

import importlib
from typing import TYPE_CHECKING

from capneg._offline import decide
from capneg._readers import load
from capneg_schemas.decision import Agreement, Change, Decision, Demand, Finding
from capneg_schemas.errors import Denied, Error, InvalidInput, Rejected, Unavailable

if TYPE_CHECKING:
    from capneg import manifest
    from capneg._client import Agent, Grant, connect
else:

    def __getattr__(name: str) -> object:
        # Offline use should not wait for the network stack to load.
        if name in ("Agent", "Grant", "connect"):
            from capneg import _client

            return getattr(_client, name)
        if name == "manifest":
            return importlib.import_module("capneg.manifest")
        raise AttributeError(f"module 'capneg' has no attribute {name!r}")


__all__ = [
    "Agent",
    "Agreement",
    "Change",
    "Decision",
    "Demand",
    "Denied",
    "Error",
    "Finding",
    "Grant",
    "InvalidInput",
    "Rejected",
    "Unavailable",
    "connect",
    "decide",
    "load",
    "manifest",
]
