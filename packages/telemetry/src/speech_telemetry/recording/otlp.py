"""Sending to an OpenTelemetry collector. Importing this needs the `otel` extra."""

import contextvars
import logging
from collections.abc import Sequence

from nv_one_logger.core.span import Span
from nv_one_logger.otel.exporter.otel_exporter import OTelExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from overrides import override

from speech_telemetry.errors import Warnings

_TIMEOUT_SECONDS = 3
_is_sending = contextvars.ContextVar("is_sending", default=False)
# It would log each retry of each batch. We warn once instead.
logging.getLogger(OTLPSpanExporter.__module__).addFilter(lambda record: not _is_sending.get())


class _Sender(OTLPSpanExporter):
    """Runs in OpenTelemetry's own thread, so training never waits for the network."""

    def __init__(self, endpoint: str, warnings: Warnings) -> None:
        path = "" if endpoint.endswith("/v1/traces") else "/v1/traces"
        super().__init__(endpoint.rstrip("/") + path, timeout=_TIMEOUT_SECONDS)
        self._warnings = warnings

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        token = _is_sending.set(True)
        reason: Exception | str = "the collector refused, or did not answer"
        try:
            if super().export(spans) is SpanExportResult.SUCCESS:
                return SpanExportResult.SUCCESS
        except Exception as error:
            reason = error
        finally:
            _is_sending.reset(token)
        self._warnings.once("sending to otlp_endpoint", reason, "It misses some events.")
        return SpanExportResult.FAILURE


class OtlpExporter(OTelExporter):
    def __init__(self, endpoint: str, warnings: Warnings) -> None:
        super().__init__(_Sender(endpoint, warnings))

    @override
    def export_start(self, span: Span) -> None:
        # OneLogger makes each span the current one, and never undoes that.
        contextvars.copy_context().run(super().export_start, span)
        # Its id has 128 bits, which OTLP's integers cannot hold.
        self._trace_spans_with_contexts[span.id][0].set_attribute(
            "one_logger_span_id", str(span.id)
        )
