"""The cost of keywords, `context="sender"` and tracing: `python -m tests.benchmarks.context`.

Each figure is CPU microseconds per message, the minimum over rounds that alternate between rows.
"""

import argparse
import contextlib
from functools import partial

import trio
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider, sampling

import trio_otp as otp
from trio_otp import otel

from .measurement import Stopwatch, check_result, print_table_header, print_table_row


class Counter(otp.GenServer):
    def __init__(self):
        self.value = 0

    @otp.handler
    def increment(self, amount=1):
        self.value += amount
        return self.value

    @otp.handler
    async def increment_async(self, amount=1):
        self.value += amount
        return self.value


async def run_calls(ref, method, message_count):
    for _ in range(message_count):
        await ref.call(method)


async def run_casts(ref, method, message_count):
    for _ in range(message_count):
        ref.cast(method)


WORKLOADS = {
    "call": (run_calls, Counter.increment),
    "cast": (run_casts, Counter.increment),
    "cast, `async def`": (run_casts, Counter.increment_async),
}


def make_providers(sampler):
    """The SDK with no span exporter, whose cost depends on the backend."""
    return {
        "tracer_provider": TracerProvider(sampler, shutdown_on_exit=False),
        "meter_provider": MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False),
    }


NO_SDK = {
    "tracer_provider": trace.NoOpTracerProvider(),
    "meter_provider": metrics.NoOpMeterProvider(),
}
ROWS = {
    "Default": {},
    "Keywords through `partial`": {"keywords": {"amount": 1}},
    '`context="sender"`': {"context": "sender"},
    "Tracing, no SDK": {"providers": NO_SDK},
    "Tracing, SDK, not sampled": {"providers": make_providers(sampling.ALWAYS_OFF)},
    "Tracing, SDK, sampled": {"providers": make_providers(sampling.ALWAYS_ON)},
}


async def measure_messages(
    workload, message_count, context="server", keywords=None, providers=None
):
    run_workload, method = workload
    method = partial(method, **keywords) if keywords else method
    stopwatch = Stopwatch()
    with contextlib.ExitStack() as stack:
        if providers:
            stack.enter_context(otel.instrument(**providers))
            tracer = providers["tracer_provider"].get_tracer("benchmark")
            stack.enter_context(tracer.start_as_current_span("request"))
        async with otp.open_server(Counter, context=context) as ref:
            with stopwatch:
                await run_workload(ref, method, message_count)
                total = await ref.call(Counter.increment, 0, timeout=600)
    check_result(total, message_count)
    return stopwatch.seconds / message_count * 1e6


def measure_sdk(operation_count):
    """The same telemetry written by hand around an empty block."""
    providers = make_providers(sampling.ALWAYS_ON)
    tracer = providers["tracer_provider"].get_tracer("benchmark")
    histogram = providers["meter_provider"].get_meter("benchmark").create_histogram("duration")
    attributes = {"server": "Counter", "handler": "increment"}
    stopwatch = Stopwatch()
    with tracer.start_as_current_span("request"), stopwatch:
        for _ in range(operation_count):
            with tracer.start_as_current_span("span", attributes={**attributes, "path": "Counter"}):
                histogram.record(0.001, attributes)
    return stopwatch.seconds / operation_count * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    samples = {(row, column): [] for row in ROWS for column in WORKLOADS}
    sdk_samples = []
    for _ in range(arguments.rounds):
        for (row, column), durations in samples.items():
            measure = partial(measure_messages, WORKLOADS[column], arguments.messages, **ROWS[row])
            durations.append(trio.run(measure))
        sdk_samples.append(measure_sdk(arguments.messages))
    print_table_header(["CPU µs per message", *WORKLOADS])
    for row in ROWS:
        print_table_row([row, *(f"{min(samples[row, column]):.1f}" for column in WORKLOADS)])
    print(f"\nOne sampled span and one histogram record, by hand: {min(sdk_samples):.1f} µs")


if __name__ == "__main__":
    main()
