"""An agent's connection to the broker, and all that it does over it.

`agent` is the way in. A requester goes on to `negotiation`, `lease` and `events`, and a provider to
`provider` and `guard`. All of them talk to the broker through `channel`. Calls go from `calling`
to `replica`, over `sessions`.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg._client.agent import (
        Agent,
        ask_broker,
        connect,
        earliest_time,
        identified,
        load_agreement,
        withdraw,
    )
    from capneg._client.call_log import LONGEST_ITEM, MOST_ITEMS, note_path
    from capneg._client.call_shape import LIST_KEYS, CallShape, Shape, join
    from capneg._client.callers import Caller, caller, serving
    from capneg._client.calling import Tool
    from capneg._client.channel import Channel
    from capneg._client.discovery import Matches, report_miss
    from capneg._client.forks import loop_of, own_agent, own_grant, own_lease, share_with_children
    from capneg._client.guard import (
        DEFAULT_MAX_SILENCE,
        Clearance,
        GrantVerifier,
        Guard,
        verifier_of,
    )
    from capneg._client.inputs import check_grant_id, check_reason
    from capneg._client.joining import InstanceKeys
    from capneg._client.judging import Callee, Used, as_shown, judge, terms_for
    from capneg._client.lease import Lease, branch_off, next_grant, renew_soon, renew_with
    from capneg._client.marks import KEYWORDS, READ, TEXT, WRITE
    from capneg._client.negotiation import Grant, Proposal
    from capneg._client.provider import Inquiry, heartbeat_timing
    from capneg._client.replica.functions import Function
    from capneg._client.retry import DEFAULT_TIMEOUT
    from capneg._client.signatures import (
        Default,
        Hint,
        Marks,
        as_data,
        default_of,
        fields_in,
        marks_of_function,
        marks_of_record,
        parameters_of,
        public_name,
        stating_default,
    )
    from capneg._client.sponsor import Sponsor, renew_credentials, show_presence
    from capneg._client.tokens import Jws, unverified_claims, verified_claims
    from capneg._client.verification import RenewedToken, VerifiedGrant
else:
    # The hook reads a token on every call, and must not load the network stack for that.
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._client.agent": [
                "Agent",
                "ask_broker",
                "connect",
                "earliest_time",
                "identified",
                "load_agreement",
                "withdraw",
            ],
            "capneg._client.call_log": ["LONGEST_ITEM", "MOST_ITEMS", "note_path"],
            "capneg._client.call_shape": ["LIST_KEYS", "CallShape", "Shape", "join"],
            "capneg._client.callers": ["Caller", "caller", "serving"],
            "capneg._client.calling": ["Tool"],
            "capneg._client.channel": ["Channel"],
            "capneg._client.judging": ["Callee", "Used", "as_shown", "judge", "terms_for"],
            "capneg._client.signatures": [
                "Default",
                "Hint",
                "Marks",
                "stating_default",
                "as_data",
                "default_of",
                "fields_in",
                "marks_of_function",
                "parameters_of",
                "public_name",
                "marks_of_record",
            ],
            "capneg._client.marks": ["KEYWORDS", "READ", "TEXT", "WRITE"],
            "capneg._client.replica.functions": ["Function"],
            "capneg._client.discovery": ["Matches", "report_miss"],
            "capneg._client.forks": [
                "loop_of",
                "own_agent",
                "own_grant",
                "own_lease",
                "share_with_children",
            ],
            "capneg._client.guard": [
                "DEFAULT_MAX_SILENCE",
                "Clearance",
                "GrantVerifier",
                "Guard",
                "verifier_of",
            ],
            "capneg._client.inputs": ["check_grant_id", "check_reason"],
            "capneg._client.lease": [
                "Lease",
                "branch_off",
                "next_grant",
                "renew_soon",
                "renew_with",
            ],
            "capneg._client.negotiation": ["Grant", "Proposal"],
            "capneg._client.provider": ["Inquiry", "heartbeat_timing"],
            "capneg._client.retry": ["DEFAULT_TIMEOUT"],
            "capneg._client.joining": ["InstanceKeys"],
            "capneg._client.sponsor": ["Sponsor", "renew_credentials", "show_presence"],
            "capneg._client.tokens": ["Jws", "unverified_claims", "verified_claims"],
            "capneg._client.verification": ["RenewedToken", "VerifiedGrant"],
        },
    )

__all__ = [
    "DEFAULT_MAX_SILENCE",
    "DEFAULT_TIMEOUT",
    "KEYWORDS",
    "LIST_KEYS",
    "LONGEST_ITEM",
    "MOST_ITEMS",
    "READ",
    "TEXT",
    "WRITE",
    "Agent",
    "CallShape",
    "Callee",
    "Caller",
    "Channel",
    "Clearance",
    "Default",
    "Function",
    "Grant",
    "GrantVerifier",
    "Guard",
    "Hint",
    "Inquiry",
    "InstanceKeys",
    "Jws",
    "Lease",
    "Marks",
    "Matches",
    "Proposal",
    "RenewedToken",
    "Shape",
    "Sponsor",
    "Tool",
    "Used",
    "VerifiedGrant",
    "as_data",
    "as_shown",
    "ask_broker",
    "branch_off",
    "caller",
    "check_grant_id",
    "check_reason",
    "connect",
    "default_of",
    "earliest_time",
    "fields_in",
    "heartbeat_timing",
    "identified",
    "join",
    "judge",
    "load_agreement",
    "loop_of",
    "marks_of_function",
    "marks_of_record",
    "next_grant",
    "note_path",
    "own_agent",
    "own_grant",
    "own_lease",
    "parameters_of",
    "public_name",
    "renew_credentials",
    "renew_soon",
    "renew_with",
    "report_miss",
    "serving",
    "share_with_children",
    "show_presence",
    "stating_default",
    "terms_for",
    "unverified_claims",
    "verified_claims",
    "verifier_of",
    "withdraw",
]
