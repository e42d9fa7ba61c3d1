"""A requester that negotiates first without OpenTelemetry and then with it, and prints the ids."""

import asyncio
import contextlib
import json
import sys

import capneg


async def main(credentials, provider):
    async with capneg.connect(credentials, timeout=30) as agent:

        def needing(tool):
            return {"agent": agent.name, "require": {"tools": [tool]}}

        ids = {"untraced": (await agent.negotiate(provider, needing("bash"))).id}
        assert not [name for name in sys.modules if name.startswith("opentelemetry")]

        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        tracers = TracerProvider()
        tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(tracers)
        with trace.get_tracer("program").start_as_current_span("task"):
            ids["traced"] = (await agent.negotiate(provider, needing("read_file"))).id
        proposal = await agent.query(provider, needing("read_file"))
        ids["handshake"] = (await proposal.bind()).id
        with contextlib.suppress(capneg.Unavailable):
            await agent.negotiate("nobody", needing("bash"), timeout=2)
    print(json.dumps(ids))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
