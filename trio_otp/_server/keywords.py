"""Passing keyword arguments to a handler.

The message's kind is the handler's name followed by `KEYWORDS_SUFFIX`, and its last argument is
the dict of keywords. It is plain data, so every mailbox and transport carries it unchanged, and a
message without keywords needs no check for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._util.signatures import find_binding_error
from .actions import NoReply
from .process import get_current_message


def wrap_with_keywords(function: Callable[..., object], *, is_async: bool) -> Callable[..., object]:
    def call_with_keywords(*args: Any) -> object:
        keywords = args[-1]  # The instance, if another node has sent no arguments.
        if type(keywords) is dict:
            problem = find_binding_error(function, len(args) - 1, *keywords)
        else:
            problem = "its keywords are not a dict"
        if problem is None:
            return function(*args[:-1], **keywords)
        # The sender may run another version of the class, so the server does not crash.
        server, envelope = get_current_message()
        detail = f"{server.format_operation(envelope[0])} cannot take these arguments: {problem}"
        server.fail_request(envelope, TypeError(f"{server.path}: {detail}"), detail)
        return _return_no_reply() if is_async else NoReply()

    return call_with_keywords


async def _return_no_reply() -> NoReply:
    return NoReply()
