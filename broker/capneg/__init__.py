"""Negotiate what one agent may do with another, and hold the result as a signed grant.

The names in `__all__` are the whole public interface.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports
from capneg_schemas.errors import Denied, Error, InvalidInput, Rejected, Unavailable

if TYPE_CHECKING:
    from capneg import manifest
    from capneg._client import Agent, Clearance, Grant, Guard, Inquiry, Lease, Proposal, connect
    from capneg._offline import decide
    from capneg._readers import load
    from capneg_schemas.decision import Agreement, Change, Decision, Demand, Finding
    from capneg_schemas.events import Event
    from capneg_schemas.replies import Match
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._client": [
                "Agent",
                "Clearance",
                "Grant",
                "Guard",
                "Inquiry",
                "Lease",
                "Proposal",
                "connect",
            ],
            "capneg._offline": ["decide"],
            "capneg._readers": ["load"],
            "capneg.manifest": ["manifest"],
            "capneg_schemas.decision": ["Agreement", "Change", "Decision", "Demand", "Finding"],
            "capneg_schemas.events": ["Event"],
            "capneg_schemas.replies": ["Match"],
        },
    )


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
