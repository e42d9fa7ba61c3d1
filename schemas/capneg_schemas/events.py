# SHIM
# ruff: noqa
from capneg_schemas.wire import EventType as EventType
from capneg_schemas.wire import Event as Event
from capneg_schemas.wire import Cursor as Cursor
from capneg_schemas.records import Cause as Cause
from capneg_schemas.records import ORDERED as ORDERED

__all__ = ["EventType", "Event", "Cursor", "Cause", "ORDERED"]
