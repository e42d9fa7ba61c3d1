"""A negotiation's spans, for a program that uses OpenTelemetry. No other one imports it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from capneg_schemas.errors import Error
from capneg_schemas.headers import MAX_TRACE_STATE, TRACE_STATE

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span


class Trace:
    """The later steps of a handshake are children of its first, so that they make one trace."""

    def __init__(self, requester: str, provider: str) -> None:
        self._parties = {"capneg.requester": requester, "capneg.provider": provider}
        self._parent: Context | None = None
        self._span: Span | None = None

    @contextlib.contextmanager
    def step(self, kind: str) -> Iterator[dict[str, str]]:
        """Yields the headers that carry the trace to a worker."""
        # Whoever has a tracer provider, or a span to continue, has imported this.
        if "opentelemetry.trace" not in sys.modules:
            yield {}
            return
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        tracer = trace.get_tracer("capneg")
        span = tracer.start_span(
            f"capneg {kind}", self._parent, trace.SpanKind.CLIENT, self._parties
        )
        context = trace.set_span_in_context(span)
        self._span, self._parent = span, self._parent or context
        # Not the program's own propagator: its baggage is none of the broker's business.
        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, context)
        if len(headers.get(TRACE_STATE, "")) > MAX_TRACE_STATE:
            del headers[TRACE_STATE]
        try:
            yield headers
        except Error as error:
            span.set_attribute("error.type", error.code)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            span.end()

    def note(self, negotiation_id: str, outcome: str) -> None:
        if self._span:
            facts = {"capneg.negotiation.id": negotiation_id, "capneg.outcome": outcome}
            self._span.set_attributes(facts)
