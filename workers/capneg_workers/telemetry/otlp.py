"""Set up metrics and tracing, and export them by OTLP if the standard variables ask for it.

An exporter is imported only then.
"""

import asyncio
import contextlib
import importlib
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any, Final, Literal, TypeVar
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource

from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.tracing import Tracing

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

Signal = Literal["METRICS", "TRACES"]
_T = TypeVar("_T")

_PACKAGES: Final = {"http/protobuf": "http", "grpc": "grpc"}
_EXPORTERS: Final = {
    "METRICS": ("metric_exporter", "OTLPMetricExporter"),
    "TRACES": ("trace_exporter", "OTLPSpanExporter"),
}
_FLUSH_SECONDS: Final = 3

_log = logging.getLogger("capneg.worker")


@contextlib.asynccontextmanager
async def open_telemetry() -> AsyncIterator[tuple[Metrics, Tracing]]:
    """On exit, the exporters get a few seconds to send what they still hold."""
    resource = _resource()
    reader = _export("METRICS", PeriodicExportingMetricReader)
    metrics = Metrics(resource, [reader] if reader else [])
    closers: list[Callable[[], object]] = [metrics.provider.shutdown] if reader else []
    tracer = None
    if provider := _export("TRACES", lambda exporter: _tracer_provider(resource, exporter)):
        closers.append(provider.shutdown)
        tracer = provider.get_tracer("capneg")
    try:
        yield metrics, Tracing(tracer)
    finally:
        await asyncio.to_thread(_close, closers)


def protocol_for(signal: Signal, environment: Mapping[str, str]) -> str | None:
    """None if the signal is not to be exported."""

    def setting(name: str) -> str:
        return environment.get(f"OTEL_{name}", "").strip().lower()

    if setting("SDK_DISABLED") == "true":
        return None
    named = {name.strip() for name in setting(f"{signal}_EXPORTER").split(",")} - {""}
    if unknown := named - {"otlp", "none", "prometheus"}:
        problem = "OTEL_%s_EXPORTER names %s, but a worker exports only by otlp"
        _log.warning(problem, signal, ", ".join(sorted(unknown)))
    if not ("otlp" in named if named else _of_exporter(signal, "ENDPOINT", environment)):
        return None
    protocol = _of_exporter(signal, "PROTOCOL", environment) or "http/protobuf"
    if protocol not in _PACKAGES:
        problem = "%s are not exported: the OTLP protocol must be http/protobuf or grpc, not %s"
        _log.error(problem, signal.lower(), protocol)
        return None
    return protocol


def _of_exporter(signal: Signal, name: str, environment: Mapping[str, str]) -> str:
    own, common = (f"OTEL_EXPORTER_OTLP_{each}" for each in (f"{signal}_{name}", name))
    return (environment.get(own, "").strip() or environment.get(common, "").strip()).lower()


def _resource() -> Resource:
    named = {SERVICE_NAME: "capneg-worker"}
    try:
        return Resource.create(named).merge(OTELResourceDetector().detect())
    except Exception as error:  # noqa: BLE001 - a detector may be anyone's
        _log.error("the resource has only its default name: check the OTEL_* variables: %s", error)
        return Resource(named)


def _tracer_provider(resource: Resource, exporter: Any) -> "TracerProvider":
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _export(signal: Signal, feed: Callable[[Any], _T]) -> _T | None:
    """What `feed` makes of the exporter. A fault in the settings of either is logged, and stops
    no negotiation."""
    protocol = protocol_for(signal, os.environ)
    if protocol is None:
        return None
    module, name = _EXPORTERS[signal]
    try:
        _keep_from_proxy(signal, protocol)
        path = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.{module}"
        feeder = feed(getattr(importlib.import_module(path), name)())
    except ImportError as error:
        fix = "install capneg with its extra `grpc`" if protocol == "grpc" else "reinstall capneg"
        _log.error("%s are not exported: %s; %s", signal.lower(), error, fix)
    except Exception as error:  # noqa: BLE001 - the exporters' errors have no common base
        _log.error("%s are not exported: check the OTEL_* variables: %s", signal.lower(), error)
    else:
        _log.info("exporting %s by OTLP (%s)", signal.lower(), protocol)
        return feeder
    return None


def _keep_from_proxy(signal: Signal, protocol: str) -> None:
    """The exporters take their proxy from the environment alone, so the exemption goes there."""
    from capneg import _urls

    endpoint = _of_exporter(signal, "ENDPOINT", os.environ) or "localhost"
    # For gRPC it may be host:port alone, or dns:///host:port.
    address = urlsplit(endpoint.replace(":///", "://") if "//" in endpoint else f"//{endpoint}")
    host = address.hostname or ""
    if _urls.is_this_machine(host):
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        if exempt != "*":
            os.environ["no_proxy"] = f"{exempt},{host}".lstrip(",")
        if "no_grpc_proxy" in os.environ:
            os.environ["no_grpc_proxy"] += f",{host}"  # noqa: SIM112 - gRPC's spelling
    elif protocol != "grpc" and (address.username or _of_exporter(signal, "HEADERS", os.environ)):
        url = _urls.parse_url(endpoint, "the endpoint")
        _urls.check_way_for_credentials(url, _urls.proxy_for(url))


def _close(closers: list[Callable[[], object]]) -> None:
    # In threads that can be left behind: with its collector down, an exporter retries for long.
    threads = [threading.Thread(target=close, daemon=True) for close in closers]
    deadline = time.monotonic() + _FLUSH_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
