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
    from capneg._client.agent import Agent, connect
    from capneg._client.consultant import Inquiry
    from capneg._client.grant import Grant
    from capneg._client.lease import Lease
    from capneg._client.negotiation import Proposal
    from capneg._guard import Clearance, Guard
    from capneg_schemas.events import Event
    from capneg_schemas.replies import Match
else:
    # Offline use should not wait for the network stack to load.
    _HOMES = {
        "Agent": "capneg._client.agent",
        "connect": "capneg._client.agent",
        "Inquiry": "capneg._client.consultant",
        "Grant": "capneg._client.grant",
        "Lease": "capneg._client.lease",
        "Proposal": "capneg._client.negotiation",
        "Clearance": "capneg._guard",
        "Guard": "capneg._guard",
        "Event": "capneg_schemas.events",
        "Match": "capneg_schemas.replies",
    }

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        if name == "manifest":
            return importlib.import_module("capneg.manifest")
        raise AttributeError(f"module 'capneg' has no attribute {name!r}")


__all__ = [
    "Agent",
    "Agreement",
    "Change",
    "Clearance",
    "Decision",
    "Demand",
    "Denied",
    "Error",
    "Event",
    "Finding",
    "Grant",
    "Guard",
    "Inquiry",
    "InvalidInput",
    "Lease",
    "Match",
    "Proposal",
    "Rejected",
    "Unavailable",
    "connect",
    "decide",
    "load",
    "manifest",
]
