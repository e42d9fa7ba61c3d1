"""A worker exports to a receiver that decodes OTLP's protobufs."""

import asyncio
import contextlib
import json
import os
import select
import socket
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.request import proxy_bypass_environment

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from capneg_workers.telemetry.otlp import open_telemetry, protocol_for
from tests.support.documents import needing, offering
from tests.support.processes import cli
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import eventually
from tests.support.wire import wire_agent

HERE = Path(__file__).parent
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
ERROR = 2


@pytest.fixture(autouse=True)
def _only_the_tests_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with mock.patch.dict(os.environ):  # Exporting adds to no_proxy.
        yield


@pytest.fixture
def proxy(monkeypatch):
    """The environment names it. Returns a function that tells whether anyone has connected."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{listening.getsockname()[1]}")
        yield lambda: bool(select.select([listening], [], [], 0)[0])


def attributes(of):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in of.attributes}


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.spans, self.services, self.metrics, self.keys = [], {}, {}, set()

    def take(self, path, body):
        if path == "/v1/traces":
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                for span in (span for scope in batch.scope_spans for span in scope.spans):
                    self.spans.append(span)
                    self.services[span.span_id] = attributes(batch.resource)["service.name"]
        elif path == "/v1/metrics":
            (batch,) = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.metrics = {m.name: m for scope in batch.scope_metrics for m in scope.metrics}

    def trace_of(self, negotiation_id):
        marked = (
            s for s in self.spans if attributes(s).get("capneg.negotiation.id") == negotiation_id
        )
        (trace_id,) = {span.trace_id for span in marked}
        return [span for span in self.spans if span.trace_id == trace_id]

    def samples(self):
        """The counters and the histograms' counts, keyed as `read_metrics` keys them."""
        found = Counter()
        for metric in self.metrics.values():
            name = metric.name.replace(".", "_")
            for point in metric.sum.data_points:
                found[f"{name}_total", *in_order(point)] = point.as_int
            for point in metric.histogram.data_points:
                found[f"{name}_seconds_count", *in_order(point)] = point.count
        return +found


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.keys.add(self.headers["x-api-key"])
        self.server.take(self.path, self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=for-the-collector")
        yield server
        server.shutdown()


def in_order(point):
    return [value for _, value in sorted(attributes(point).items())]


def edges(spans):
    """Each span's name with its parent's. A parent that is not among them is a KeyError."""
    names = {span.span_id: span.name for span in spans} | {b"": None}
    return {(names[span.parent_span_id], span.name) for span in spans}


@pytest.mark.environment
async def test_a_receiver_gets_the_metrics_and_connected_traces(receiver, tmp_path):
    """A trap of retries or telemetry: trace headers are missed in another letter case, and a caller
    can force sampling. capneg writes them in lower case, and follows only an authenticated
    sender."""
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1") as stack:
        provider, planner, odd = await stack.enrol("coder", "planner", "odd")
        async with stack.connect(provider) as coder, wire_agent(stack.creds(odd)) as wire:
            await coder.advertise(offering(coder, "read_file", "bash"))
            client = [HERE / "traced_client.py", stack.creds(planner), provider]
            settings = {"program": sys.executable, "env": {"OTEL_SERVICE_NAME": "planner"}}
            ids = json.loads((await asyncio.to_thread(cli, *client, **settings)).stdout)
            garbled = {"traceparent": "00-no-trace", "tracestate": "?" * 600, "capneg-after": "x"}
            frame = wire.frame(wire.negotiation(provider, needing(wire)))
            ids["garbled"] = (await wire.send_frame(frame, headers=garbled))["id"]
            unsigned = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            await wire.send_frame(b"unsigned\n{}", headers=unsigned)
        await eventually(lambda: stack.metrics()["capneg_negotiations_total", "unavailable"])
        scraped = stack.metrics()
    # The worker has stopped, and sent what it had.

    traced = receiver.trace_of(ids["traced"])
    inside = {("worker negotiate", name) for name in ("redis EVAL", "decide", "audit")}
    outside = {
        (None, "task"),
        ("task", "capneg negotiate"),
        ("capneg negotiate", "worker negotiate"),
    }
    assert edges(traced) >= outside | inside
    assert {receiver.services[span.span_id] for span in traced} == {"planner", "capneg-worker"}
    assert edges(receiver.trace_of(ids["handshake"])) >= {
        (None, "capneg query"),
        ("capneg query", "worker query"),
        ("capneg query", "capneg bind"),
        ("capneg bind", "worker bind"),
        ("worker bind", "audit"),
    }
    for name in ("untraced", "garbled"):
        assert edges(receiver.trace_of(ids[name])) >= {(None, "worker negotiate"), *inside}
    assert b"\xab" * 16 not in {span.trace_id for span in receiver.spans}
    roots = {span.name for span in receiver.spans if not span.parent_span_id}
    assert roots == {"task", "capneg query", "capneg negotiate", "worker negotiate"}
    failed = {
        (s.name, attributes(s)["error.type"]) for s in receiver.spans if s.status.code == ERROR
    }
    assert failed >= {(f"{side} negotiate", "provider_absent") for side in ("capneg", "worker")}

    exported = receiver.samples()
    assert exported == {k: v for k, v in scraped.items() if k[0].endswith(("_total", "_count"))}
    assert exported["capneg_negotiations_total", "agreed"] == 4
    assert exported["capneg_agreement_phase_seconds_count", "decision"] == 4
    assert exported["capneg_retries_total", "provider_absent"] >= 1
    assert exported["capneg_retries_total", "other"] == 1
    assert receiver.keys == {"for-the-collector"}

    log = (stack.folder / "logs" / "worker-1.log").read_text()
    (line,) = (
        each for each in map(json.loads, log.splitlines()) if each.get("id") == ids["traced"]
    )
    assert line["trace_id"] == traced[0].trace_id.hex()


@pytest.mark.parametrize("exempt", ["", "other.invalid", "*"])
async def test_a_collector_on_this_machine_is_reached_directly(
    receiver, proxy, monkeypatch, exempt
):
    monkeypatch.setenv("NO_PROXY", exempt)
    async with open_telemetry():
        assert bool(proxy_bypass_environment("other.invalid")) == bool(exempt)
    assert (receiver.keys, proxy()) == ({"for-the-collector"}, False)


async def test_no_proxy_is_handed_a_collectors_key_in_a_plain_request(proxy, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector.invalid")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=for-the-collector")
    async with open_telemetry():
        pass
    assert (caplog.text.count("add collector.invalid to NO_PROXY"), proxy()) == (2, False)


@pytest.mark.environment
def test_grpc_carries_both_signals_past_a_proxy(proxy):
    names = json.loads(cli(HERE / "grpc_round_trip.py", program=sys.executable).stdout)
    assert {"capneg.negotiations", "worker negotiate"} <= set(names)
    assert not proxy()


@pytest.mark.parametrize(
    ("settings", "metrics", "traces"),
    [
        ({}, None, None),
        ({"OTEL_SERVICE_NAME": "a", "OTEL_EXPORTER_OTLP_ENDPOINT": " "}, None, None),
        (ENDPOINT, "http/protobuf", "http/protobuf"),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, None, None),
        (ENDPOINT | {"OTEL_METRICS_EXPORTER": "none"}, None, "http/protobuf"),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, "http/protobuf", "grpc"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1"}, None, "http/protobuf"),
        ({"OTEL_METRICS_EXPORTER": "prometheus, otlp"}, "http/protobuf", None),
    ],
)
def test_only_the_standard_variables_turn_export_on(settings, metrics, traces):
    assert (protocol_for("METRICS", settings), protocol_for("TRACES", settings)) == (
        metrics,
        traces,
    )


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "its extra `grpc`"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "OTEL_TRACES_EXPORTER names zipkin"),
    ],
)
@pytest.mark.usefixtures("receiver")
async def test_a_setting_that_cannot_work_is_named(monkeypatch, caplog, name, value, complaint):
    monkeypatch.setenv(name, value)
    for module in ("metric_exporter", "trace_exporter"):
        monkeypatch.setitem(sys.modules, f"opentelemetry.exporter.otlp.proto.grpc.{module}", None)
    async with open_telemetry() as (_, tracing):
        assert isinstance(tracing.span("any"), contextlib.nullcontext)
    assert complaint in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "lost"),
    [
        ("OTEL_BSP_MAX_QUEUE_SIZE", "100", "traces"),
        ("OTEL_SPAN_EVENT_COUNT_LIMIT", "many", "traces"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "0", "metrics"),
    ],
)
@pytest.mark.usefixtures("receiver")
async def test_a_setting_that_the_sdk_refuses_costs_one_export(
    monkeypatch, caplog, name, value, lost
):
    monkeypatch.setenv(name, value)
    async with open_telemetry() as (telemetry, _):
        assert list(telemetry.registry.collect())
    (complaint,) = (each.message for each in caplog.records if each.levelname == "ERROR")
    assert complaint.startswith(f"{lost} are not exported: check the OTEL_* variables")


def test_with_no_variable_no_exporter_is_imported():
    program = """
import asyncio, sys
from capneg_workers.telemetry import otlp
async def main():
    async with otlp.open_telemetry():
        print(*sys.modules)
asyncio.run(main())
"""
    loaded = cli("-c", program, program=sys.executable).stdout.split()
    unwanted = ("opentelemetry.exporter.otlp", "opentelemetry.sdk.trace", "google.protobuf", "grpc")
    assert "opentelemetry.sdk.metrics" in loaded
    assert not [name for name in loaded if name.startswith(unwanted)]
