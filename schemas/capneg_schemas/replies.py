# SHIM
# ruff: noqa
from capneg_schemas.wire import Reply as Reply
from capneg_schemas.wire import Decided as Decided
from capneg_schemas.wire import Proposed as Proposed
from capneg_schemas.wire import Standing as Standing
from capneg_schemas.wire import Done as Done
from capneg_schemas.wire import Match as Match
from capneg_schemas.wire import Found as Found
from capneg_schemas.wire import Revoked as Revoked
from capneg_schemas.wire import RevocationList as RevocationList
from capneg_schemas.wire import KeySet as KeySet
from capneg_schemas.wire import Loaded as Loaded
from capneg_schemas.wire import EventPage as EventPage
from capneg_schemas.wire import Failed as Failed
from capneg_schemas.wire import Bundled as Bundled
from capneg_schemas.wire import Consult as Consult
from capneg_schemas.wire import RevocationNews as RevocationNews
from capneg_schemas.wire import AnyReply as AnyReply
from capneg_schemas.wire import AnyPush as AnyPush

__all__ = [
    "Reply",
    "Decided",
    "Proposed",
    "Standing",
    "Done",
    "Match",
    "Found",
    "Revoked",
    "RevocationList",
    "KeySet",
    "Loaded",
    "EventPage",
    "Failed",
    "Bundled",
    "Consult",
    "RevocationNews",
    "AnyReply",
    "AnyPush",
]
