"""The spans and metrics of one runtime."""

import gc
import weakref
from contextvars import ContextVar
from functools import partial

import pytest
import trio
import trio.testing
from opentelemetry import baggage, trace
from opentelemetry import context as otel_context
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler
from opentelemetry.trace import SpanKind, StatusCode

import trio_otp as otp
from tests.cluster.harness import NodeThread
from tests.helpers.waiting import wait_until
from trio_otp import otel

from .telemetry import Telemetry

SECRET = "hunter2"
call_count = ContextVar("call_count", default=0)
each_context = pytest.mark.parametrize("context", ["server", "sender"])


class Service(otp.GenServer):
    def __init__(self, key=None):
        pass

    @otp.handler
    def echo(self, value=None):
        return value

    @otp.handler(raises=KeyError)
    async def run(self, function, *args):
        return await function(*args)

    @otp.handler(concurrent=True, cancel_with_caller=True)
    async def run_concurrently(self, function, *args):
        return await function(*args)

    @otp.handler
    def crash(self, value=None):
        raise ValueError(value)

    @otp.handler
    def count_call(self):
        call_count.set(call_count.get() + 1)
        return call_count.get()

    def handle_call(self, request, caller):
        return request

    def handle_cast(self, request):
        return request

    def handle_info(self, message):
        pass

    def handle_continue(self, value):
        pass


async def raise_error(error):
    await trio.sleep(1)
    raise error


@each_context
async def test_each_message_is_a_child_of_its_sender(telemetry, context):
    async with otp.open_server(Service, context=context) as ref:
        with telemetry.start_span("request"):
            await ref.call(partial(Service.echo, value=SECRET))
            ref.cast(Service.echo, SECRET)
            await ref.cast_wait(Service.echo, SECRET)
            await otp.call(ref, otp.Reply(SECRET))
            otp.cast(ref, None)
            otp.send(ref, SECRET)
            await otp.sys.get_state(ref)
        await ref.call(Service.echo)
    *spans, request, unrelated = telemetry.get_spans()
    assert [(span.name, span.kind) for span in spans] == [
        ("Service.echo", SpanKind.SERVER),
        ("Service.echo", SpanKind.CONSUMER),
        ("Service.echo", SpanKind.CONSUMER),
        ("Service.handle_call", SpanKind.SERVER),
        ("Service.handle_cast", SpanKind.CONSUMER),
        ("Service.handle_info", SpanKind.CONSUMER),
    ]
    assert all(span.parent == request.context for span in spans)
    assert all(span.status.is_unset and SECRET not in span.to_json() for span in spans)
    assert unrelated.parent is None
    assert dict(spans[-1].attributes) == {
        "trio_otp.server": "Service",
        "trio_otp.handler": "handle_info",
        "trio_otp.path": "Service",
        "trio_otp.message_type": "str",
    }


@each_context
async def test_interleaved_requests_stay_in_their_traces(telemetry, context):
    async def query_database(number):
        await trio.sleep(1)
        with telemetry.start_span(f"query {number}"):
            await trio.sleep(1)
        return baggage.get_baggage("tenant")

    async def make_request(number):
        otel_context.attach(baggage.set_baggage("tenant", number))
        with telemetry.start_span(f"request {number}"):
            arguments = (inner.call, Service.run, query_database, number)
            assert await outer.call(Service.run_concurrently, *arguments, timeout=60) == number

    async with (
        otp.open_server(Service, context=context) as outer,
        otp.open_server(Service, context=context) as inner,
        trio.open_nursery() as nursery,
    ):
        for number in range(2):
            nursery.start_soon(make_request, number)
    spans = {span.context.span_id: span for span in telemetry.get_spans()}
    for number in range(2):
        chain = [span for span in spans.values() if span.name == f"query {number}"]
        while chain[-1].parent:
            chain.append(spans[chain[-1].parent.span_id])
        expected = ["Service.run", "Service.run_concurrently", f"request {number}"]
        assert [span.name for span in chain[1:]] == expected


@each_context
async def test_continue_has_span_and_notification_has_none(telemetry, context):
    async with otp.open_server(Service, context=context) as ref:
        otp.cast(ref, otp.Continue(1))
        otp.send_after(ref, "tick", 1)
        await trio.sleep(2)
    assert telemetry.get_parent_names() == [
        ("Service.handle_cast", None),
        ("Service.handle_continue", "Service.handle_cast"),
    ]
    assert telemetry.get_points("trio_otp.handler.duration")["Service", "handle_info"].count == 1


@pytest.mark.parametrize(("context", "expected"), [("server", [1, 2]), ("sender", [1, 1])])
async def test_tracing_does_not_change_context_option(telemetry, context, expected):
    async with otp.open_server(Service, context=context) as ref:
        assert [await ref.call(Service.count_call) for _ in range(2)] == expected


CRASHES = {
    "sync": (lambda ref: ref.cast(Service.crash, SECRET), "ValueError"),
    "async": (lambda ref: ref.cast(Service.run, raise_error, OSError(SECRET)), "OSError"),
    "concurrent": (
        lambda ref: ref.cast(Service.run_concurrently, raise_error, OSError(SECRET)),
        "OSError",
    ),
    "exit": (lambda ref: ref.cast(Service.run, raise_error, otp.Exit(SECRET)), "str"),
    "stop": (lambda ref: ref.cast(Service.echo, otp.Stop(OSError(SECRET))), "OSError"),
    "bad_return": (lambda ref: otp.cast(ref, SECRET), "BadReturn"),
    "bad_step": (lambda ref: ref.cast(Service.echo, otp.Reply(1, SECRET)), "BadReturn"),
    "handler_timeout": (lambda ref: ref.cast(Service.run, trio.sleep_forever), "HandlerTimeout"),
}


@each_context
@pytest.mark.parametrize("name", CRASHES)
async def test_crash_marks_span_without_values(telemetry, context, name):
    send, error_type = CRASHES[name]
    async with otp.open_supervisor(
        [otp.child(Service, name="s", context=context, handler_timeout=5)]
    ):
        send(Service.ref("s"))
        await trio.sleep(10)
    [span] = telemetry.get_spans()
    assert span.status.status_code is StatusCode.ERROR
    assert span.attributes["error.type"] == error_type
    assert SECRET not in span.to_json()
    assert telemetry.get_values("trio_otp.supervisor.restarts") == {("root",): 1}


@each_context
async def test_crash_report_is_logged_in_span(telemetry, context):
    def record_span(event):
        if isinstance(event, otp.events.ProcessEnded) and event.crashed:
            current_spans.append(trace.get_current_span().get_span_context())

    current_spans = []
    with otp.events.subscribe(record_span):
        async with otp.open_supervisor([otp.child(Service, name="s", context=context)]):
            with pytest.raises(otp.ProcessExited):
                await Service.ref("s").call(Service.crash)
    [span] = telemetry.get_spans()
    assert current_spans == [span.context]
    assert "in crash" in span.events[0].attributes["exception.stacktrace"]


async def test_kill_marks_span(telemetry):
    async with otp.open_supervisor([otp.child(Service, name="s")]):
        Service.ref("s").cast(Service.run, trio.sleep_forever)
        await trio.sleep(1)
        otp.send_exit("s", otp.KILL)
    assert telemetry.get_spans()[0].attributes["error.type"] == "KILLED"


async def test_expected_outcomes_are_not_errors(telemetry):
    async with otp.open_supervisor([otp.child(Service, name="s")]):
        ref = Service.ref("s")
        with pytest.raises(KeyError):
            await ref.call(Service.run, raise_error, KeyError(SECRET))
        with pytest.raises(otp.CallTimeout):
            await ref.call(Service.run_concurrently, trio.sleep_forever)
        await trio.sleep(1)
        await ref.call(Service.echo, otp.Stop())
    raised, cancelled, stopped = telemetry.get_spans()
    assert raised.attributes["trio_otp.raised"] == "KeyError"
    assert cancelled.attributes["trio_otp.cancelled"] is True
    assert all(span.status.is_unset for span in (raised, cancelled, stopped))


async def test_trace_survives_keep_mailbox_and_keyed_start(telemetry):
    children = [
        otp.child(Service, name="s", keep_mailbox=True, hibernate_after=0),
        otp.keyed_supervisor(Service, name="keyed"),
    ]
    async with otp.open_supervisor(children):
        Service.ref("s").cast(Service.crash)
        with telemetry.start_span("request"):
            await Service.ref("s").call(Service.echo)
            await Service.ref(otp.Keyed("keyed", 1)).call(Service.count_call)
    assert telemetry.get_parent_names() == [
        ("Service.crash", None),
        ("Service.echo", "request"),
        ("Service.count_call", "request"),
        ("request", None),
    ]


async def test_request_that_waits_in_pool_stays_in_its_trace(telemetry):
    async with otp.open_supervisor([otp.pool(Service, size=1, name="pool")]):
        for number in range(3):
            with telemetry.start_span(f"request {number}"):
                Service.ref("pool").cast(Service.run, trio.sleep, 2)
        await trio.sleep(1)
        assert telemetry.get_values("trio_otp.mailbox.length") == {("Service",): 2}
    assert telemetry.get_parent_names()[3:] == [("Service.run", f"request {n}") for n in range(3)]


async def test_metrics_record_duration_mailbox_length_and_drops(telemetry):
    async with otp.open_supervisor([otp.keyed_supervisor(Service, name="keyed")]):
        for key in range(2):
            ref = Service.ref(otp.Keyed("keyed", key))
            for _ in range(4):
                ref.cast(Service.run, trio.sleep, 2)
        await trio.sleep(1)
        assert telemetry.get_values("trio_otp.mailbox.length") == {("Service",): 6}
        await trio.sleep(10)
        assert telemetry.get_values("trio_otp.mailbox.length") == {("Service",): 0}
        for _ in range(3):
            Service.ref("nobody").cast(Service.echo)
    assert telemetry.get_values("trio_otp.mailbox.length") == {}
    assert telemetry.get_values("trio_otp.messages.dropped") == {("no_process",): 3}
    duration = telemetry.get_points("trio_otp.handler.duration")["Service", "run"]
    assert (duration.count, duration.sum) == (8, 16)


async def test_instrument_applies_to_running_servers_until_block_ends():
    telemetry = Telemetry()
    async with otp.open_supervisor([otp.child(Service, name="s")]):
        ref = Service.ref("s")
        for _ in range(2):
            await ref.call(Service.count_call)
            with telemetry.instrument(), telemetry.start_span("request"):
                await ref.call(Service.echo)
                assert telemetry.get_values("trio_otp.mailbox.length") == {("Service",): 0}
                ref.cast(Service.run, trio.sleep, 1)
                ref.cast(Service.count_call)
                await trio.testing.wait_all_tasks_blocked()
            await ref.call(Service.count_call)
            # Nothing is left that would slow the program.
            assert ref._endpoint.fast_path_limit > 0
            assert ref._endpoint.dispatch_table is Service.__otp__.dispatch_table
            assert not ref._endpoint.runtime.reporter.subscriptions
    expected = [("Service.echo", "request"), ("request", None), ("Service.run", "request")]
    assert telemetry.get_parent_names() == expected * 2


@pytest.mark.real_clock
async def test_instrument_applies_to_tree_on_another_thread():
    async def call_repeatedly():
        while True:
            await Service.ref("s").call(Service.echo)
            await trio.sleep(0.01)

    telemetry = Telemetry()
    async with NodeThread([otp.child(Service, name="s"), call_repeatedly]):
        with telemetry.instrument():
            await wait_until(telemetry.get_spans)


@pytest.mark.parametrize("method_name", ["on_start", "on_end"])
async def test_faulty_span_processor_is_logged(telemetry, caplog, method_name):
    def fail(*args, **kwargs):
        raise RuntimeError("faulty processor")

    processor = SpanProcessor()
    setattr(processor, method_name, fail)
    telemetry.tracer_provider.add_span_processor(processor)
    async with otp.open_server(Service) as ref:
        assert await ref.call(Service.echo, 1) == 1
    assert "faulty processor" in caplog.text


async def test_faulty_sampler_is_logged(caplog):
    class FaultySampler(StaticSampler):
        def should_sample(self, *args, **kwargs):
            raise RuntimeError("faulty sampler")

    provider = TracerProvider(FaultySampler(Decision.DROP), shutdown_on_exit=False)
    with otel.instrument(tracer_provider=provider):
        async with otp.open_server(Service) as ref:
            assert await ref.call(Service.echo, 1) == 1
    assert "faulty sampler" in caplog.text


async def test_exited_server_is_released(telemetry):
    async with otp.open_server(Service) as ref:
        await ref.call(Service.echo)
        pid_ref = weakref.ref(ref.pid)
    del ref
    gc.collect()
    assert pid_ref() is None


async def test_instrument_takes_effect_without_with_statement():
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentation = otel.instrument(tracer_provider=provider)
    try:
        async with otp.open_server(Service) as ref:
            await ref.call(Service.echo, 1)
    finally:
        with instrumentation:
            pass
    assert [span.name for span in exporter.get_finished_spans()] == ["Service.echo"]


async def test_instrument_works_without_sdk_and_rejects_nesting():
    with otel.instrument():
        with pytest.raises(RuntimeError, match="active already"), otel.instrument():
            pass
        async with otp.open_server(Service) as ref:
            assert await ref.call(Service.echo, 1) == 1
