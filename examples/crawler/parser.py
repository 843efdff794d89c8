"""The parser. Each worker's interpreter imports this module, so it imports little."""

import trio_otp as otp

LINK_PREFIX = '<a href="'


class Parser(otp.GenServer):
    @otp.handler
    def find_links(self, html: str) -> list[str]:
        links = set()
        index = 0
        while (start := html.find(LINK_PREFIX, index)) >= 0:
            start += len(LINK_PREFIX)
            end = html.find('"', start)
            links.add(html[start:end])
            # A deliberate bug: without a closing quote `end` is -1, and the search starts again.
            index = end + 1
        return sorted(links)
