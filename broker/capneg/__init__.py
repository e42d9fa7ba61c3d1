"""Negotiate what one agent may do with another, and hold the result as a signed grant.

The names in `__all__` are the whole public interface.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports
from capneg_schemas.errors import Denied, Error, InvalidInput, Rejected, Unavailable

if TYPE_CHECKING:
    from capneg import manifest
    from capneg._client.agent import Agent, connect
    from capneg._client.consultant import Inquiry
    from capneg._client.grant import Grant
    from capneg._client.lease import Lease
    from capneg._client.negotiation import Proposal
    from capneg._guard import Clearance, Guard
    from capneg._offline import decide
    from capneg._readers import load
    from capneg_schemas.decision import Agreement, Change, Decision, Demand, Finding
    from capneg_schemas.events import Event
    from capneg_schemas.replies import Match
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._client.agent": ["Agent", "connect"],
            "capneg._client.consultant": ["Inquiry"],
            "capneg._client.grant": ["Grant"],
            "capneg._client.lease": ["Lease"],
            "capneg._client.negotiation": ["Proposal"],
            "capneg._guard": ["Clearance", "Guard"],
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
