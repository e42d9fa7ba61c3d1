"""Spans, made only in a program that has imported OpenTelemetry."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from capneg_schemas.errors import Error
from capneg_schemas.wire import MAX_TRACE_STATE, TRACE_STATE

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span


def is_tracing() -> bool:
    return "opentelemetry.trace" in sys.modules


def _has_a_trace() -> bool:
    """Many libraries import OpenTelemetry. Until it is set up, it can only pass a trace on."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return False
    is_set_up = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    return is_set_up or trace.get_current_span() is not trace.INVALID_SPAN


class Trace:
    """A client's spans. The later steps are children of the first, so that they make one trace."""

    def __init__(self, requester: str, provider: str) -> None:
        self._parties = {"capneg.requester": requester, "capneg.provider": provider}
        self._parent: Context | None = None
        self._span: Span | None = None

    def step(self, kind: str) -> AbstractContextManager[dict[str, str]]:
        """Yields the headers that carry the trace to a worker or a replica."""
        return self._in_span(kind) if _has_a_trace() else contextlib.nullcontext({})

    @contextlib.contextmanager
    def _in_span(self, kind: str) -> Iterator[dict[str, str]]:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        tracer = trace.get_tracer("capneg")
        span = tracer.start_span(
            f"capneg {kind}", self._parent, trace.SpanKind.CLIENT, self._parties
        )
        context = trace.set_span_in_context(span)
        self._span, self._parent = span, self._parent or context
        # Not the program's own propagator: its baggage is none of the other side's business.
        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, context)
        if len(headers.get(TRACE_STATE, "")) > MAX_TRACE_STATE:
            del headers[TRACE_STATE]
        with _ending(span):
            yield headers

    def note(self, facts: Mapping[str, str]) -> None:
        if self._span:
            self._span.set_attributes(facts)


@contextlib.contextmanager
def server_span(kind: str, headers: Mapping[str, str], facts: Mapping[str, str]) -> Iterator[None]:
    """It is the current span, so that what a served function does joins its caller's trace."""
    if not is_tracing():
        yield
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract(headers)
    tracer = trace.get_tracer("capneg")
    span = tracer.start_span(f"capneg {kind}", parent, trace.SpanKind.SERVER, facts)
    with _ending(span), trace.use_span(span, record_exception=False, set_status_on_exception=False):
        yield


@contextlib.contextmanager
def _ending(span: "Span") -> Iterator[None]:
    from opentelemetry.trace import StatusCode

    try:
        yield
    except Error as error:
        span.set_attribute("error.type", error.code)
        span.set_status(StatusCode.ERROR)
        raise
    finally:
        span.end()
