"""Enforce grants in front of servers and agents that know nothing of them.

Each name loads its module on first use, so that a command loads only its own gateway.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg._gateway.a2a.connect import connect_a2a
    from capneg._gateway.a2a.protocol import stable_code
    from capneg._gateway.a2a.serve import serve_a2a
    from capneg._gateway.gate import Gate, GrantPermit
    from capneg._gateway.mcp.approvals import ApprovalFile
    from capneg._gateway.mcp.call_terms import refuse_encoded
    from capneg._gateway.mcp.connect import ConnectGateway
    from capneg._gateway.mcp.leases import RevisionLeases
    from capneg._gateway.mcp.listen import listen_mcp
    from capneg._gateway.mcp.local import LocalBroker, LocalLog
    from capneg._gateway.mcp.offer import ServerSettings, read_overlay
    from capneg._gateway.mcp.preflight import check_fit
    from capneg._gateway.mcp.protocol import CLIENT_FEATURES, DENIED_KEY, WORDINGS_KEY
    from capneg._gateway.mcp.serve import serve_mcp
    from capneg._gateway.mcp.stdio import StdioEndpoint, standard_endpoint
    from capneg._gateway.mcp.wrap import WrapGateway
    from capneg._gateway.ownership import OWNER_PATH
    from capneg._gateway.permit import OBSERVING
    from capneg._gateway.renewals import Renewals
    from capneg._gateway.requests import read_request
    from capneg._gateway.sidecar.server import serve_sidecar
    from capneg._gateway.web import Listener, LocalListener
    from capneg._tools import own_schema, refuse_misfits
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._gateway.a2a.connect": ["connect_a2a"],
            "capneg._gateway.a2a.serve": ["serve_a2a"],
            "capneg._gateway.gate": ["Gate", "GrantPermit"],
            "capneg._gateway.mcp.call_terms": ["refuse_encoded"],
            "capneg._gateway.mcp.approvals": ["ApprovalFile"],
            "capneg._gateway.mcp.connect": ["ConnectGateway"],
            "capneg._tools": ["own_schema", "refuse_misfits"],
            "capneg._gateway.mcp.leases": ["RevisionLeases"],
            "capneg._gateway.mcp.listen": ["listen_mcp"],
            "capneg._gateway.mcp.local": ["LocalBroker", "LocalLog"],
            "capneg._gateway.mcp.offer": ["ServerSettings", "read_overlay"],
            "capneg._gateway.mcp.preflight": ["check_fit"],
            "capneg._gateway.a2a.protocol": ["stable_code"],
            "capneg._gateway.mcp.protocol": ["CLIENT_FEATURES", "DENIED_KEY", "WORDINGS_KEY"],
            "capneg._gateway.mcp.serve": ["serve_mcp"],
            "capneg._gateway.mcp.stdio": ["StdioEndpoint", "standard_endpoint"],
            "capneg._gateway.mcp.wrap": ["WrapGateway"],
            "capneg._gateway.ownership": ["OWNER_PATH"],
            "capneg._gateway.permit": ["OBSERVING"],
            "capneg._gateway.renewals": ["Renewals"],
            "capneg._gateway.requests": ["read_request"],
            "capneg._gateway.sidecar.server": ["serve_sidecar"],
            "capneg._gateway.web": ["Listener", "LocalListener"],
        },
    )

__all__ = [
    "CLIENT_FEATURES",
    "DENIED_KEY",
    "OBSERVING",
    "OWNER_PATH",
    "WORDINGS_KEY",
    "ApprovalFile",
    "ConnectGateway",
    "Gate",
    "GrantPermit",
    "Listener",
    "LocalBroker",
    "LocalListener",
    "LocalLog",
    "Renewals",
    "RevisionLeases",
    "ServerSettings",
    "StdioEndpoint",
    "WrapGateway",
    "check_fit",
    "connect_a2a",
    "listen_mcp",
    "own_schema",
    "read_overlay",
    "read_request",
    "refuse_encoded",
    "refuse_misfits",
    "serve_a2a",
    "serve_mcp",
    "serve_sidecar",
    "stable_code",
    "standard_endpoint",
]
