"""OpenTelemetry's SDK with in-memory exporters."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from trio_otp import otel


class Telemetry:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.start_span = self.tracer_provider.get_tracer("test").start_as_current_span
        self._reader = InMemoryMetricReader()
        self._meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def instrument(self):
        return otel.instrument(
            tracer_provider=self.tracer_provider, meter_provider=self._meter_provider
        )

    def get_spans(self):
        return self.exporter.get_finished_spans()

    def get_parent_names(self):
        """Return `(name, parent's name)` for each span, in the order in which they ended."""
        names = {span.context.span_id: span.name for span in self.get_spans()}
        return [
            (span.name, span.parent and names[span.parent.span_id]) for span in self.get_spans()
        ]

    def get_points(self, name):
        """Return the data points of a metric, by the values of their attributes."""
        data = self._reader.get_metrics_data()
        return {
            tuple(point.attributes.values()): point
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in metric.data.data_points
        }

    def get_values(self, name):
        return {key: point.value for key, point in self.get_points(name).items()}
