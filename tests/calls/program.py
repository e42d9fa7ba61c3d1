"""An agent in a process of its own, for tests that kill it or set up its tracing."""

import asyncio
import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import capneg
from tests.calls.support import ALL, Work, needing


async def serve(credentials):
    async with capneg.connect(credentials) as agent:
        work = Work()
        await agent.serve(work.functions)
        print("serving", flush=True)
        await work.started.get()
        print("started", flush=True)
        await asyncio.sleep(120)


async def serve_blocking(credentials):
    async def model(seconds: float):
        print("started", flush=True)
        time.sleep(seconds)
        return "answer"

    async with capneg.connect(credentials) as agent:
        await agent.serve([model])
        print("serving", flush=True)
        await asyncio.sleep(120)


async def call(credentials, provider):
    async with capneg.connect(credentials) as agent:
        await (await agent.negotiate(provider, ALL)).call("wait", timeout=600)


async def trace(*credentials):
    """Prints each span's parent."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    tracers, spans = TracerProvider(), InMemorySpanExporter()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(tracers)
    tracer = trace.get_tracer("program")

    def traced():
        tracer.start_span("inside").end()

    async with capneg.connect(credentials[0]) as coder, capneg.connect(credentials[1]) as planner:
        await coder.serve([traced])
        grant = await planner.negotiate(coder.name, needing("traced"))
        spans.clear()
        with tracer.start_as_current_span("task"):
            await grant.call("traced")
    ended = spans.get_finished_spans()
    names = {span.context.span_id: span.name for span in ended}
    print(json.dumps({span.name: span.parent and names[span.parent.span_id] for span in ended}))


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
