"""Export to a gRPC receiver, and print the names that it decodes.

A process of its own, because gRPC's threads do not mix with the forks of other tests.
"""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from capneg_schemas.wire import Negotiate
from capneg_workers.telemetry.otlp import open_telemetry

names = []


class Metrics(metrics_service_pb2_grpc.MetricsServiceServicer):
    def Export(self, request, context):  # noqa: N802 - the protocol's name
        names.extend(each.name for each in request.resource_metrics[0].scope_metrics[0].metrics)
        return metrics_service_pb2.ExportMetricsServiceResponse()


class Traces(trace_service_pb2_grpc.TraceServiceServicer):
    def Export(self, request, context):  # noqa: N802 - the protocol's name
        names.extend(each.name for each in request.resource_spans[0].scope_spans[0].spans)
        return trace_service_pb2.ExportTraceServiceResponse()


async def main():
    server = grpc.server(ThreadPoolExecutor(2))
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Metrics(), server)
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Traces(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
    os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "grpc"
    header = {"v": 1, "broker": "", "agent": "a", "nonce": "", "sent": 0, "deadline": 0}
    message = Negotiate(**header, provider="b", request=b"{}", key="", started=0)
    async with open_telemetry() as (_, tracing):
        with tracing.serving(message, {}, 1):
            pass
    server.stop(None).wait()
    print(json.dumps(names))


if __name__ == "__main__":
    asyncio.run(main())
