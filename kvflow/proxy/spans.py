"""OpenTelemetry's spans: one for a request, and within it one for each call to a worker."""

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .http.downstream import Downstream

# The one format that vLLM and SGLang read.
_W3C = TraceContextTextMapPropagator()


class Spans:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("kvflow.proxy")

    def of_request(self, client: Downstream, route: str, request_id: str) -> Span:
        """It takes the client's `traceparent` away, since each call has its own."""
        given = {name.decode(): value.decode("latin-1") for name, value in client.headers.items()}
        client.lines = [line for line in client.lines if line[0] != b"traceparent"]
        attributes = {
            "http.request.method": client.method,
            "http.route": route,
            "kvflow.request_id": request_id,
        }
        return self._tracer.start_span(
            f"{client.method} {route}", _W3C.extract(given), SpanKind.SERVER, attributes
        )

    def of_call(self, parent: Span, role: str, worker: str) -> tuple[Span, bytes]:
        """Give it, and the header that makes it the parent of the worker's spans."""
        within = trace.set_span_in_context(parent)
        span = self._tracer.start_span(role, within, SpanKind.CLIENT, {"kvflow.worker": worker})
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(span))
        return span, f"traceparent: {headers['traceparent']}\r\n".encode() if headers else b""

    def end(self, span: Span, status: int, error: str | None) -> None:
        if status:
            span.set_attribute("http.response.status_code", status)
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        span.end()
