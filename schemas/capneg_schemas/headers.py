# SHIM
# ruff: noqa
from capneg_schemas.wire import TRACE_PARENT as TRACE_PARENT
from capneg_schemas.wire import TRACE_STATE as TRACE_STATE
from capneg_schemas.wire import MAX_TRACE_STATE as MAX_TRACE_STATE
from capneg_schemas.wire import AFTER as AFTER

__all__ = ["TRACE_PARENT", "TRACE_STATE", "MAX_TRACE_STATE", "AFTER"]
