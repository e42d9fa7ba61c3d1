"""NATS headers on a negotiation. They are optional and unsigned, and only telemetry reads them."""

from typing import Final

TRACE_PARENT: Final = "traceparent"
TRACE_STATE: Final = "tracestate"
MAX_TRACE_STATE: Final = 512
AFTER: Final = "capneg-after"
"""On a retry or a `give_up`: the code with which the attempt before it failed."""
