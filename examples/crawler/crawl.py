"""Fetching pages concurrently, and parsing them on other cores."""

from functools import partial
from math import inf

import httpx
import outcome
import trio

import trio_otp as otp
from trio_otp.isolation import isolated

from .parser import Parser
from .site import serve_site

parsers = Parser.ref("parsers")


async def find_page_links(client: httpx.AsyncClient, path: str) -> list[str]:
    response = await client.get(path)
    response.raise_for_status()
    # The task's own timeout bounds this call.
    links = await parsers.call(Parser.find_links, response.text, timeout=inf)
    return [link for link in links if httpx.URL(link).is_relative_url]  # Stay on this site.


async def crawl_site(sup: otp.SupervisorRef, url: str) -> dict[str, outcome.Maybe[list[str]]]:
    """Return the links or the error of each page that can be reached from `/`."""
    pages: dict[str, outcome.Maybe[list[str]]] = {}
    seen_paths = {"/"}
    send_channel, frontier = trio.open_memory_channel[str](inf)
    send_channel.send_nowait("/")
    backoff = otp.Backoff(max_attempts=2)
    async with (
        httpx.AsyncClient(base_url=url, trust_env=False) as client,
        send_channel,
        frontier,
        sup.map_tasks(
            partial(find_page_links, client), frontier, concurrency=8, timeout=30, backoff=backoff
        ) as results,
    ):
        async for path, result in results:
            pages[path] = result
            if isinstance(result, outcome.Value):
                for link in sorted(set(result.value) - seen_paths):
                    seen_paths.add(link)
                    send_channel.send_nowait(link)
            if len(pages) == len(seen_paths):
                send_channel.close()
    return pages


def format_result(result: outcome.Maybe[list[str]]) -> str:
    match result:
        case outcome.Value():
            return f"{len(result.value)} link(s)"
        case outcome.Error(error=httpx.HTTPStatusError() as error):
            return f"failed with status {error.response.status_code}"
        case outcome.Error(error=otp.ProcessExited() as error):
            return f"its parser exited with {type(error.reason).__name__}"
        case _:
            return f"failed with {result.error!r}"


async def main() -> None:
    pool = otp.pool(isolated(Parser), size=2, name="parsers", handler_timeout=1)
    async with otp.open_supervisor([pool], id="crawler") as sup:
        [url] = await sup.start(serve_site, id="site")
        pages = await crawl_site(sup, url)
        await sup.terminate_child("site")
    for path, result in sorted(pages.items()):
        print(f"{path}: {format_result(result)}")
