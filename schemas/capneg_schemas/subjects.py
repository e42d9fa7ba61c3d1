# SHIM
# ruff: noqa
from capneg_schemas.wire import QUEUE as QUEUE
from capneg_schemas.wire import URGENT_QUEUE as URGENT_QUEUE
from capneg_schemas.wire import FROM_ANY_AGENT as FROM_ANY_AGENT
from capneg_schemas.wire import Push as Push
from capneg_schemas.wire import Notification as Bell
from capneg_schemas.wire import Topic as Topic
from capneg_schemas.wire import from_agent as from_agent
from capneg_schemas.wire import sender as sender
from capneg_schemas.wire import to_agent as to_agent
from capneg_schemas.wire import inbox as inbox
from capneg_schemas.wire import is_in_inbox as is_in_inbox

__all__ = [
    "QUEUE",
    "URGENT_QUEUE",
    "FROM_ANY_AGENT",
    "Push",
    "Bell",
    "Topic",
    "from_agent",
    "sender",
    "to_agent",
    "inbox",
    "is_in_inbox",
]
