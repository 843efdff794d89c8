"""The site to crawl, served on 127.0.0.1."""

import hypercorn.trio
import trio
from quart import abort
from quart_trio import QuartTrio

import trio_otp as otp

PAGES = {
    "": '<a href="/tea">Tea</a> <a href="/coffee">Coffee</a> <a href="/broken">Broken</a>',
    "tea": '<a href="/">Home</a> <a href="/unclosed">Unclosed</a> <a href="/green">Green</a>',
    "coffee": '<a href="/tea">Tea</a> <a href="/flaky">Flaky</a>',
    "green": '<a href="/tea">Tea</a>',
    "flaky": '<a href="/">Home</a>',
    "unclosed": '<a href="/tea',  # The parser never returns from this page.
}

app = QuartTrio(__name__)
requested_names: set[str] = set()


@app.get("/")
@app.get("/<name>")
async def get_page(name: str = "") -> str:
    is_first_request = name not in requested_names
    requested_names.add(name)
    if name == "broken" or (name == "flaky" and is_first_request):
        abort(503)
    return PAGES.get(name) or abort(404)


async def serve_site(task_status: trio.TaskStatus[list[str]]) -> None:
    """Pass the site's URLs to `task_status`."""
    config = hypercorn.Config()
    config.bind = ["127.0.0.1:0"]
    await hypercorn.trio.serve(
        app, config, shutdown_trigger=otp.stop_requested, task_status=task_status
    )
