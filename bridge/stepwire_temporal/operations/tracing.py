"""OpenTelemetry. Spans cost nothing until something installs a tracer provider."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from temporalio.client import Interceptor

from stepwire.errors import ConfigurationError

_tracer = trace.get_tracer("stepwire")

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@contextmanager
def private_span(name: str, **options: Any) -> Iterator[trace.Span]:
    """A current span that records the type of an exception, but not its text."""
    with _tracer.start_as_current_span(
        name, record_exception=False, set_status_on_exception=False, **options
    ) as span:
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise


def is_tracing() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def temporal_interceptors() -> list[Interceptor]:
    """What carries a trace from the POST, through the workflow, into each activity."""
    if not is_tracing():
        return []
    from temporalio.contrib.opentelemetry import TracingInterceptor  # needs the otel extra

    return [TracingInterceptor()]


def export_traces(service: str) -> None:
    """Export as OpenTelemetry's own variables say, unless the app has its own provider."""
    if is_tracing() or not any(map(os.environ.get, _ENDPOINTS)):
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ConfigurationError("To export traces: pip install 'stepwire[otel]'") from None
    os.environ.setdefault("OTEL_SERVICE_NAME", service)
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
