# SHIM
# ruff: noqa
from capneg_schemas.wire import VERSION as VERSION
from capneg_schemas.wire import CLOCK_SKEW_SECONDS as CLOCK_SKEW_SECONDS
from capneg_schemas.wire import MAX_TIMEOUT_SECONDS as MAX_TIMEOUT_SECONDS
from capneg_schemas.wire import PRESENCE_SECONDS as PRESENCE_SECONDS
from capneg_schemas.wire import MAX_REASON_LENGTH as MAX_REASON_LENGTH
from capneg_schemas.wire import MAX_MATCHES as MAX_MATCHES
from capneg_schemas.wire import MAX_BUNDLED as MAX_BUNDLED
from capneg_schemas.wire import MAX_BUNDLE_BYTES as MAX_BUNDLE_BYTES
from capneg_schemas.wire import MAX_CALLS as MAX_CALLS
from capneg_schemas.wire import ID as ID
from capneg_schemas.wire import Count as Count
from capneg_schemas.wire import Millis as Millis
from capneg_schemas.wire import Nonce as Nonce
from capneg_schemas.wire import Short as Short
from capneg_schemas.wire import Id as Id
from capneg_schemas.wire import Replica as Replica
from capneg_schemas.wire import Reason as Reason
from capneg_schemas.wire import Header as Header
from capneg_schemas.wire import Message as Message
from capneg_schemas.wire import Negotiate as Negotiate
from capneg_schemas.wire import Query as Query
from capneg_schemas.wire import Bind as Bind
from capneg_schemas.wire import Decline as Decline
from capneg_schemas.wire import Bundle as Bundle
from capneg_schemas.wire import Answer as Answer
from capneg_schemas.wire import Approve as Approve
from capneg_schemas.wire import Refuse as Refuse
from capneg_schemas.wire import GiveUp as GiveUp
from capneg_schemas.wire import Advertise as Advertise
from capneg_schemas.wire import Heartbeat as Heartbeat
from capneg_schemas.wire import Withdraw as Withdraw
from capneg_schemas.wire import Find as Find
from capneg_schemas.wire import Revoke as Revoke
from capneg_schemas.wire import Confirm as Confirm
from capneg_schemas.wire import ListKeys as ListKeys
from capneg_schemas.wire import Load as Load
from capneg_schemas.wire import CallRecord as Call
from capneg_schemas.wire import Report as Report
from capneg_schemas.wire import Follow as Follow
from capneg_schemas.wire import HandshakeMessage as HandshakeMessage
from capneg_schemas.wire import PresenceMessage as PresenceMessage
from capneg_schemas.wire import GrantMessage as GrantMessage
from capneg_schemas.wire import AnyMessage as AnyMessage
from capneg_schemas.wire import presence_seconds as presence_seconds
from capneg_schemas.wire import kind_of as kind_of

__all__ = [
    "VERSION",
    "CLOCK_SKEW_SECONDS",
    "MAX_TIMEOUT_SECONDS",
    "PRESENCE_SECONDS",
    "MAX_REASON_LENGTH",
    "MAX_MATCHES",
    "MAX_BUNDLED",
    "MAX_BUNDLE_BYTES",
    "MAX_CALLS",
    "ID",
    "Count",
    "Millis",
    "Nonce",
    "Short",
    "Id",
    "Replica",
    "Reason",
    "Header",
    "Message",
    "Negotiate",
    "Query",
    "Bind",
    "Decline",
    "Bundle",
    "Answer",
    "Approve",
    "Refuse",
    "GiveUp",
    "Advertise",
    "Heartbeat",
    "Withdraw",
    "Find",
    "Revoke",
    "Confirm",
    "ListKeys",
    "Load",
    "Call",
    "Report",
    "Follow",
    "HandshakeMessage",
    "PresenceMessage",
    "GrantMessage",
    "AnyMessage",
    "presence_seconds",
    "kind_of",
]
