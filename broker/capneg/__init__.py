"""Negotiate what one agent may do with another, and hold the result as a signed grant.

The names in `__all__` are the whole public interface.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports
from capneg_schemas.errors import CallFailed, Denied, Error, InvalidInput, Unavailable

if TYPE_CHECKING:
    from capneg import manifest
    from capneg._blocking import (
        SyncAgent,
        SyncGrant,
        SyncGuard,
        SyncLease,
        SyncProposal,
        connect_sync,
    )
    from capneg._client import (
        READ,
        TEXT,
        WRITE,
        Agent,
        Caller,
        Clearance,
        Grant,
        Guard,
        Inquiry,
        Lease,
        Matches,
        Proposal,
        Tool,
        caller,
        connect,
    )
    from capneg._load import load
    from capneg._offline import decide
    from capneg_schemas.budgets import Balance
    from capneg_schemas.decision import Agreement, Change, Decision, Demand, Finding, Rejected
    from capneg_schemas.wire import Event, Match
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._client": [
                "Agent",
                "Caller",
                "Clearance",
                "Grant",
                "Guard",
                "Inquiry",
                "Lease",
                "Matches",
                "Proposal",
                "READ",
                "TEXT",
                "Tool",
                "WRITE",
                "caller",
                "connect",
            ],
            "capneg._blocking": [
                "SyncAgent",
                "SyncGrant",
                "SyncGuard",
                "SyncLease",
                "SyncProposal",
                "connect_sync",
            ],
            "capneg._offline": ["decide"],
            "capneg._load": ["load"],
            "capneg.manifest": ["manifest"],
            "capneg_schemas.budgets": ["Balance"],
            "capneg_schemas.decision": [
                "Agreement",
                "Change",
                "Decision",
                "Demand",
                "Finding",
                "Rejected",
            ],
            "capneg_schemas.wire": ["Event", "Match"],
        },
    )


__all__ = [
    "READ",
    "TEXT",
    "WRITE",
    "Agent",
    "Agreement",
    "Balance",
    "CallFailed",
    "Caller",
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
    "Matches",
    "Proposal",
    "Rejected",
    "SyncAgent",
    "SyncGrant",
    "SyncGuard",
    "SyncLease",
    "SyncProposal",
    "Tool",
    "Unavailable",
    "caller",
    "connect",
    "connect_sync",
    "decide",
    "load",
    "manifest",
]
