import http.client
import runpy
from urllib.parse import urlsplit

import trio
from prometheus_client import generate_latest

import trio_otp as otp

from ..helpers.subprocesses import PROJECT_ROOT, start_python
from ..helpers.waiting import TIMEOUT_SECONDS

EXAMPLE_PATH = PROJECT_ROOT / "examples" / "metrics.py"


def test_scrape_shows_crashes_and_restarts():
    with start_python(EXAMPLE_PATH, 0) as application:
        url = urlsplit(application.wait_for_match(r"http://\S+")[0])
        # An event is logged before it is counted, so wait for the second crash and restart.
        for _ in range(2):
            application.wait_for_match("restart", stream="stderr")
        connection = http.client.HTTPConnection(url.netloc, timeout=TIMEOUT_SECONDS)
        connection.request("GET", url.path)
        page = connection.getresponse().read().decode()
        connection.close()
        application.send_signal()
        assert application.wait_for_exit()[0] == 0
    assert 'otp_crashes_total{branch="feeds",error="ConnectionError"}' in page
    assert 'otp_restarts_total{branch="feeds"}' in page


async def test_dynamic_children_add_no_series(autojump_clock):
    async def handle_connection(number):
        await trio.sleep(1)
        raise ValueError(number)

    metrics = runpy.run_path(str(EXAMPLE_PATH))["Metrics"]({"connections"})
    get_sample_value = metrics.registry.get_sample_value
    children = [otp.dynamic_supervisor(name="connections"), (metrics.sample, 0.1)]
    with otp.events.subscribe(metrics.count):
        async with otp.open_supervisor(children):
            for number in range(100):
                otp.DynamicSupervisor.ref("connections").temporary.start_soon(
                    handle_connection, number
                )
                otp.cast(f"user-{number}", "hello")
            await trio.sleep(0.5)
            assert get_sample_value("otp_processes", {"branch": "connections"}) == 101
            await trio.sleep(1)
    assert get_sample_value("otp_healthy") == 1
    assert (
        get_sample_value("otp_crashes_total", {"branch": "connections", "error": "ValueError"})
        == 100
    )
    assert get_sample_value("otp_dropped_total", {"branch": "other", "cause": "no_process"}) == 100
    assert len(generate_latest(metrics.registry).splitlines()) < 30
