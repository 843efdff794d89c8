"""Traces, context and keywords across HTTP, isolated children, nodes, asyncio and threads."""

import asyncio
import contextlib
import os
import socket
import sys
from functools import partial

import httpx
import hypercorn.trio
import pytest
import structlog
import trio
import uvicorn
from opentelemetry import trace
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.trace import StatusCode
from structlog.contextvars import bound_contextvars

import trio_otp as otp
from tests.cluster.harness import Broker, join_with_peer
from tests.helpers.subprocesses import PROJECT_ROOT, Subprocess
from tests.helpers.waiting import TIMEOUT_SECONDS, wait_until
from trio_otp import aio, blocking, cluster
from trio_otp.isolation import isolated

from .services import Relay, SpanReader, describe_spans
from .telemetry import Telemetry

pytestmark = pytest.mark.real_clock

REMOTE_RELAY = otp.Remote("relay", "b")
TRACE_ID, CLIENT_SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
REQUEST_HEADERS = {"traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN_ID}-01", "baggage": "tenant=acme"}


@pytest.fixture
def broker(tmp_path):
    """A broker with the node `b`, which has an exporter of its own."""
    with Broker(tmp_path) as broker:
        command = [sys.executable, "-m", "tests.otel.services", broker.url]
        with Subprocess(*command, cwd=PROJECT_ROOT):
            yield broker


async def get_remote_spans():
    return await SpanReader.ref(otp.Remote("spans", "b")).call(SpanReader.get_spans)


def make_children(broker):
    return [
        cluster.node("a", broker.url),
        otp.child(Relay, name="local"),
        isolated(otp.child(Relay, name="isolated")),
    ]


def make_application(telemetry):
    async def handle_request(scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        else:
            route = ["isolated", REMOTE_RELAY]
            pid, tenant = await Relay.ref("local").call(Relay.forward, route, timeout=60)
            assert pid != os.getpid()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": tenant.encode()})

    return OpenTelemetryMiddleware(
        handle_request, tracer_provider=telemetry.tracer_provider, exclude_spans=["send", "receive"]
    )


async def request_page(listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/page"
    async with httpx.AsyncClient(trust_env=False, timeout=TIMEOUT_SECONDS) as client:
        return await client.get(url, headers=REQUEST_HEADERS)


async def serve_on_trio(application, children, listener):
    config = hypercorn.Config()
    config.bind = [f"fd://{os.dup(listener.fileno())}"]
    async with otp.open_supervisor(children), trio.open_nursery() as nursery:
        await cluster.wait_for_nodes("b")
        is_done = trio.Event()
        await nursery.start(
            partial(hypercorn.trio.serve, application, config, shutdown_trigger=is_done.wait)
        )
        response = await request_page(listener)
        is_done.set()
        return response, await get_remote_spans()


async def serve_on_asyncio(application, children, listener):
    server = uvicorn.Server(uvicorn.Config(application, lifespan="off", log_config=None, ws="none"))
    async with aio.open_supervisor(children), asyncio.TaskGroup() as tasks:
        await aio.run_trio(cluster.wait_for_nodes, "b")
        tasks.create_task(server.serve([listener]))
        response = await request_page(listener)
        server.should_exit = True
        return response, await get_remote_spans()


@pytest.mark.parametrize(
    "serve",
    [partial(trio.run, serve_on_trio), lambda *args: asyncio.run(serve_on_asyncio(*args))],
    ids=["hypercorn", "uvicorn"],
)
def test_http_request_is_one_trace_through_isolated_child_and_node(telemetry, broker, serve):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        response, remote_spans = serve(make_application(telemetry), make_children(broker), listener)
    assert response.text == "acme"
    spans = describe_spans(telemetry) + remote_spans
    assert {span["context"]["trace_id"] for span in spans} == {f"0x{TRACE_ID}"}
    spans_by_parent = {span["parent_id"]: span for span in spans}
    chain, span_id = [], f"0x{CLIENT_SPAN_ID}"
    while span := spans_by_parent.get(span_id):
        chain.append((span["name"], span["attributes"].get("trio_otp.path")))
        span_id = span["context"]["span_id"]
    assert len(chain) == len(spans)
    assert chain == [
        ("GET /page", None),
        ("Relay.forward", "root/local"),
        ("Relay.forward", "root/isolated"),
        ("Relay.forward", "root/relay"),
    ]


# Another node


async def test_remote_casts_and_crash_are_in_sender_trace(telemetry, broker):
    ref = Relay.ref(REMOTE_RELAY)
    async with join_with_peer(broker):
        with telemetry.start_span("request") as request:
            ref.cast(Relay.get_span_id)
            await ref.cast_wait(Relay.get_span_id)
            with pytest.raises(otp.ProcessExited):
                await ref.call(Relay.crash)
        spans = await get_remote_spans()
    request_id = f"0x{trace.format_span_id(request.get_span_context().span_id)}"
    assert [(s["kind"], s["parent_id"], s["status"]["status_code"]) for s in spans] == [
        ("SpanKind.CONSUMER", request_id, "UNSET"),
        ("SpanKind.CONSUMER", request_id, "UNSET"),
        ("SpanKind.SERVER", request_id, "ERROR"),
    ]


async def test_remote_keywords_arrive_and_variables_do_not_leak(broker):
    ref = Relay.ref(REMOTE_RELAY)
    bind = partial(Relay.get_variables, bind={"leaked": True})
    async with join_with_peer(broker):
        with bound_contextvars(request="r1"):
            ref.cast(bind)
            await ref.cast_wait(bind)
            assert [await ref.call(bind) for _ in range(2)] == [{}, {}]
        assert await ref.call(partial(Relay.forward, addresses=[])) != (os.getpid(), None)
        with pytest.raises(TypeError, match=r"Relay\.get_variables cannot take .*'bnd'"):
            await ref.call(partial(Relay.get_variables, bnd=1))
        with pytest.raises(TypeError, match="keywords are not a dict"):
            await otp._process.calls.request(ref._route, "get_variables=", (), 5)
        spans = await get_remote_spans()
    assert [span["name"] for span in spans[:4]] == ["Relay.get_variables"] * 4
    assert all(span["parent_id"] is None for span in spans)


# An isolated child


@contextlib.asynccontextmanager
async def open_isolated_relay(**options):
    async with otp.open_supervisor([isolated(otp.child(Relay, name="relay", **options))]):
        yield Relay.ref("relay")


async def test_isolated_child_follows_instrument_and_reports_durations():
    telemetry = Telemetry()
    async with open_isolated_relay() as ref:
        with telemetry.instrument():
            span_id = await ref.call(Relay.get_span_id)
            ref.cast(Relay.log_concurrently, "text")
            ref.cast(partial(Relay.log, unknown=1))
            with pytest.raises(TypeError):
                ref.cast(Relay.log, lambda: "not serializable")
            await wait_until(lambda: len(telemetry.get_spans()) == 4)
            durations = telemetry.get_points("trio_otp.handler.duration")
            assert durations["Relay", "get_span_id"].count == 1
            await wait_until(lambda: not ref._endpoint._instance.tracked_messages._messages)
        assert await ref.call(Relay.get_span_id) == 0
    assert len(telemetry.get_spans()) == 4
    assert telemetry.get_spans()[0].context.span_id == span_id


@pytest.mark.parametrize(
    ("method", "error_type"),
    [(Relay.crash, "ValueError"), (Relay.kill_interpreter, "OSProcessExited")],
)
async def test_isolated_crash_marks_only_its_span(telemetry, method, error_type):
    async with open_isolated_relay(keep_mailbox=True) as ref:
        with telemetry.start_span("request"):
            ref.cast(method)
            await ref.call(Relay.get_span_id, timeout=TIMEOUT_SECONDS)
    crashed, not_begun, retried, request = telemetry.get_spans()
    assert crashed.status.status_code is StatusCode.ERROR
    assert crashed.attributes["error.type"] == error_type
    assert not_begun.attributes["trio_otp.begun"] is False
    assert not_begun.status.is_unset and retried.status.is_unset
    assert crashed.parent == retried.parent == request.context
    assert telemetry.get_values("trio_otp.supervisor.restarts") == {("root",): 1}


async def test_isolated_backlog_has_one_span_for_each_message(telemetry, monkeypatch):
    monkeypatch.setattr("trio_otp.isolation._senders._MAX_OPEN_SPANS", 2)
    async with open_isolated_relay() as ref:
        for _ in range(5):
            ref.cast(Relay.get_span_id)
        assert len(telemetry.get_spans()) == 3
    assert len(telemetry.get_spans()) == 5


async def test_isolated_supervisor_passes_trace_on(telemetry):
    nested = isolated(otp.supervisor([otp.child(Relay, name="nested")]))
    async with otp.open_supervisor([otp.child(Relay, name="local"), nested]):
        with telemetry.start_span("request"):
            await Relay.ref("nested").call(Relay.forward, ["local"], timeout=TIMEOUT_SECONDS)
        assert telemetry.get_points("trio_otp.handler.duration")["Relay", "forward"].count == 2
    assert telemetry.get_parent_names() == [("Relay.forward", "request"), ("request", None)]


async def test_pool_of_isolated_workers_keeps_each_trace(telemetry):
    async def make_request(number):
        with telemetry.start_span(f"request {number}"):
            await Relay.ref("pool").call(Relay.get_span_id, timeout=TIMEOUT_SECONDS)

    spec = otp.pool(isolated(Relay), size=2, name="pool")
    async with otp.open_supervisor([spec]), trio.open_nursery() as nursery:
        for number in range(6):
            nursery.start_soon(make_request, number)
    parents = sorted(parent for _, parent in telemetry.get_parent_names() if parent)
    assert parents == [f"request {number}" for number in range(6)]


@pytest.mark.parametrize("crash", [Relay.crash, Relay.crash_concurrently, Relay.kill_interpreter])
async def test_isolated_log_lines_and_crash_report_have_sender_variables(crash, log_lines):
    async with open_isolated_relay(context="sender") as ref:
        for request, method in [("r1", Relay.log), ("r2", Relay.log_concurrently)]:
            with bound_contextvars(request=request):
                await ref.call(method, request)
        await ref.call(Relay.log_concurrently, "unbound")
        with bound_contextvars(request="r3"), pytest.raises(otp.ProcessExited):
            await ref.call(crash)
    assert [(line["event"][:18], line.get("request")) for line in log_lines[:5]] == [
        ("r1", "r1"),
        ("after r1", "r1"),
        ("r2", "r2"),
        ("unbound", None),
        ("root/relay crashed", "r3"),
    ]


# asyncio and threads


class AsyncioUser(otp.GenServer, context="sender"):
    @otp.handler
    async def call_from_asyncio(self):
        return await aio.run_asyncio(Relay.ref("relay").call, Relay.get_variables)


def test_asyncio_task_is_sender(telemetry):
    async def make_request(request):
        with bound_contextvars(request=request), telemetry.start_span("request"):
            return await AsyncioUser.ref("user").call(AsyncioUser.call_from_asyncio)

    async def main():
        relay = otp.child(Relay, name="relay", context="sender")
        async with aio.open_supervisor([relay, otp.child(AsyncioUser, name="user")]):
            return await asyncio.gather(make_request("r1"), make_request("r2"))

    assert asyncio.run(main()) == [{"request": "r1"}, {"request": "r2"}]
    assert sorted(telemetry.get_parent_names()) == [
        *[("AsyncioUser.call_from_asyncio", "request")] * 2,
        *[("Relay.get_variables", "AsyncioUser.call_from_asyncio")] * 2,
        *[("request", None)] * 2,
    ]


def test_instrument_applies_to_running_asyncio_host():
    async def main():
        async with aio.open_supervisor([otp.child(Relay, name="relay")]):
            with telemetry.instrument():
                await Relay.ref("relay").call(Relay.get_span_id)

    telemetry = Telemetry()
    asyncio.run(main())
    assert telemetry.get_parent_names() == [("Relay.get_span_id", None)]


def test_thread_behind_portal_is_sender():
    telemetry, ref = Telemetry(), Relay.ref("relay")
    with (
        blocking.open_supervisor([otp.child(Relay, name="relay", context="sender")]) as portal,
        telemetry.instrument(),
        telemetry.start_span("request"),
        bound_contextvars(request="r1"),
    ):
        portal.cast(ref, partial(Relay.get_variables, bind={"leaked": True}))
        assert portal.call(ref, Relay.get_variables) == {"request": "r1"}
        assert structlog.contextvars.get_contextvars() == {"request": "r1"}
    expected = [*[("Relay.get_variables", "request")] * 2, ("request", None)]
    assert telemetry.get_parent_names() == expected
