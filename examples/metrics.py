"""Prometheus metrics from the event hook. Needs `prometheus-client`.

    python examples/metrics.py 9100
    curl 127.0.0.1:9100/metrics

Every value of a label is a series that Prometheus keeps. A path such as `root/rooms/lobby` or
`root/echo#4711` is unbounded, so a series is labelled with the top-level branch, and never with a
pid, a whole path or an error's message.
"""

import collections
import contextlib
import sys
from collections.abc import AsyncIterator, Collection

import trio
from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

import trio_otp as otp


class Metrics:
    def __init__(self, branches: Collection[str]) -> None:
        self.branches = branches
        registry = self.registry = CollectorRegistry()
        labels = ["branch"]
        self.crashes = Counter("otp_crashes", "Crashes", [*labels, "error"], registry=registry)
        self.restarts = Counter("otp_restarts", "Restarts", labels, registry=registry)
        self.dropped = Counter(
            "otp_dropped", "Dropped messages", [*labels, "cause"], registry=registry
        )
        self.processes = Gauge("otp_processes", "Running processes", labels, registry=registry)
        self.queued = Gauge("otp_queued", "Messages in mailboxes", labels, registry=registry)
        self.healthy = Gauge("otp_healthy", "1 while the tree is healthy", registry=registry)

    def get_branch(self, path: str) -> str:
        name = path.removeprefix("root/").partition("/")[0]
        return name if name in self.branches else "other"

    def count(self, event: otp.events.Event) -> None:
        branch = self.get_branch(event.path)
        match event:
            case otp.events.ProcessEnded(crashed=True, reason=reason):
                self.crashes.labels(branch, type(reason).__name__).inc()
            case otp.events.SupervisorDecided(action="restart"):
                self.restarts.labels(branch).inc()
            case otp.events.MessagesDropped(cause=cause, count=count):
                self.dropped.labels(branch, cause).inc(count)

    async def sample(self, interval: float) -> None:
        # A scrape runs in the HTTP server's thread, and `snapshot` must run in trio's.
        while True:
            snapshot = otp.snapshot()
            processes, queued = collections.Counter[str](), collections.Counter[str]()
            for info in snapshot:
                branch = self.get_branch(info.path)
                processes[branch] += info.pid is not None
                queued[branch] += info.mailbox
            for branch in (*self.branches, "other"):
                self.processes.labels(branch).set(processes[branch])
                self.queued.labels(branch).set(queued[branch])
            self.healthy.set(snapshot.healthy)
            await trio.sleep(interval)


@contextlib.asynccontextmanager
async def serve(metrics: Metrics, port: int, interval: float = 5) -> AsyncIterator[None]:
    server, _ = start_http_server(port, "127.0.0.1", metrics.registry)
    print(f"http://127.0.0.1:{server.server_port}/metrics", flush=True)
    try:
        with otp.events.subscribe(metrics.count):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(metrics.sample, interval)
                yield
                nursery.cancel_scope.cancel()
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(server.shutdown)
        server.server_close()


async def poll_feed() -> None:
    """Crash, so that the counters have non-zero values."""
    raise ConnectionError("the feed is down")


if __name__ == "__main__":
    feeds = otp.supervisor([otp.child(poll_feed, backoff=otp.Backoff())], id="feeds")
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 9100
    otp.run([feeds], within=[serve(Metrics(branches={"feeds"}), port)])
