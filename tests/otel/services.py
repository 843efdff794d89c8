"""Servers that other interpreters import, and a node: `python -m tests.otel.services url`."""

import json
import logging
import os
import signal
import sys

import structlog
import trio
from opentelemetry import baggage, trace

import trio_otp as otp
from trio_otp import cluster

from .telemetry import Telemetry

logger = logging.getLogger("service")


class Relay(otp.GenServer):
    @otp.handler
    async def forward(self, addresses):
        """Call each address through the one before it. Return what the last server sees."""
        if addresses:
            return await Relay.ref(addresses[0]).call(Relay.forward, addresses[1:], timeout=60)
        return os.getpid(), baggage.get_baggage("tenant")

    @otp.handler
    def get_span_id(self):
        return trace.get_current_span().get_span_context().span_id

    @otp.handler
    def get_variables(self, *, bind=None):
        variables = structlog.contextvars.get_contextvars()
        structlog.contextvars.bind_contextvars(**bind or {})
        return variables

    @otp.handler
    def log(self, text):
        logger.warning(text)
        return otp.Continue(f"after {text}")

    def handle_continue(self, text):
        logger.warning(text)

    @otp.handler(concurrent=True)
    async def log_concurrently(self, text):
        await trio.lowlevel.checkpoint()
        logger.warning(text)

    @otp.handler
    def crash(self):
        raise ValueError("requested")

    @otp.handler(concurrent=True)
    async def crash_concurrently(self):
        self.crash()

    @otp.handler
    def kill_interpreter(self):
        os.kill(os.getpid(), signal.SIGKILL)


class SpanReader(otp.GenServer):
    def __init__(self, telemetry):
        self._telemetry = telemetry

    @otp.handler
    def get_spans(self):
        return describe_spans(self._telemetry)


def describe_spans(telemetry):
    return [json.loads(span.to_json()) for span in telemetry.get_spans()]


async def run_node(url):
    telemetry = Telemetry()
    children = [
        otp.child(Relay, name="relay", context="sender"),
        otp.child(SpanReader, telemetry, name="spans"),
        cluster.node("b", url),
    ]
    with telemetry.instrument():
        async with otp.open_supervisor(children, max_restarts=100) as supervisor:
            await supervisor.wait(signals=[signal.SIGTERM])


if __name__ == "__main__":
    logging.disable()
    trio.run(run_node, sys.argv[1])
