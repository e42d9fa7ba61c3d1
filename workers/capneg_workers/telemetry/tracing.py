"""The worker's spans in a negotiation's trace.

A span has names, ids and codes, but never an exception's text or a Redis key or value.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Final

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from capneg_schemas.errors import Error
from capneg_schemas.wire import MAX_TRACE_STATE, TRACE_PARENT, TRACE_STATE, Negotiate, kind_of

_NO_SPAN: Final = contextlib.nullcontext()
_PROPAGATOR: Final = TraceContextTextMapPropagator()


class Tracing:
    def __init__(self, tracer: Tracer | None) -> None:
        self._tracer = tracer

    def serving(
        self, message: Negotiate, headers: Mapping[str, str], arrived: float
    ) -> AbstractContextManager[None]:
        """Only for a message that is authenticated, since its sender may decide on sampling."""
        if self._tracer is None:
            return _NO_SPAN
        attributes = {
            "messaging.system": "nats",
            "capneg.requester": message.agent,
            "capneg.provider": message.provider,
        }
        name, start = f"worker {kind_of(message)}", int(arrived * 1e9)
        parent = _parent_in(headers)
        return _inside(
            self._tracer.start_span(name, parent, SpanKind.SERVER, attributes, start_time=start)
        )

    def span(
        self, name: str, kind: SpanKind = SpanKind.INTERNAL, attributes: Mapping[str, str] = {}
    ) -> AbstractContextManager[None]:
        """A child of the current span. Outside a sampled negotiation, it does nothing."""
        if self._tracer is None or not trace.get_current_span().is_recording():
            return _NO_SPAN
        return _inside(self._tracer.start_span(name, kind=kind, attributes=attributes))

    def redis_span(self, command: str) -> AbstractContextManager[None]:
        attributes = {"db.system.name": "redis", "db.operation.name": command}
        return self.span(f"redis {command}", SpanKind.CLIENT, attributes)

    def note(self, attributes: Mapping[str, str | bool]) -> None:
        if self._tracer:
            trace.get_current_span().set_attributes(attributes)

    def trace_id(self) -> str | None:
        if self._tracer and (span := trace.get_current_span()).is_recording():
            return trace.format_trace_id(span.get_span_context().trace_id)
        return None


def _parent_in(headers: Mapping[str, str]) -> Context:
    carrier = {name: headers[name] for name in (TRACE_PARENT, TRACE_STATE) if name in headers}
    bounded = {name: value for name, value in carrier.items() if len(value) <= MAX_TRACE_STATE}
    return _PROPAGATOR.extract(bounded, Context())


@contextlib.contextmanager
def _inside(span: trace.Span) -> Iterator[None]:
    with trace.use_span(
        span, end_on_exit=True, record_exception=False, set_status_on_exception=False
    ):
        try:
            yield
        except Exception as error:
            code = error.code if isinstance(error, Error) else type(error).__name__
            if code == "awaiting_provider":
                span.set_attribute("capneg.outcome", code)
            else:
                span.set_attribute("error.type", code)
                span.set_status(StatusCode.ERROR)
            raise
