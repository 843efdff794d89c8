"""Checking a remote request's arguments against its handler."""

import functools

import pytest
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from trio_otp._process.addresses import resolve_address
from trio_otp._remote.permissions import validate_request
from trio_otp._remote.protocol import Cast, ProtocolError


def inject_session(method):
    @functools.wraps(method)
    def wrapper(self, *args):
        return method(self, "session", *args)

    return wrapper


def pass_through(method):
    @functools.wraps(method)
    async def wrapper(*args, **kwargs):
        return await method(*args, **kwargs)

    return wrapper


class Server(otp.GenServer):
    @otp.handler
    def with_default(self, left, right=1): ...

    @otp.handler
    def variadic(self, first, *others): ...

    @otp.handler
    def with_optional_keyword(self, first, *, flag=False): ...

    @otp.handler
    def with_required_keyword(self, *, flag): ...

    @otp.handler
    @inject_session
    def decorated(self, session, first):
        return session, first

    @otp.handler
    @pass_through
    @pass_through
    async def add(self, left, right):
        return left + right

    @otp.handler(concurrent=True)
    @pass_through
    async def add_concurrently(self, left, right):
        return left + right

    @otp.handler
    @pass_through
    async def recurse_without_argument(self, first):
        await self.recurse_without_argument()


@pytest.mark.parametrize(
    ("handler", "expected_counts"),
    [
        ("with_default", [1, 2]),
        ("variadic", [1, 2, 3]),
        ("with_optional_keyword", [1]),
        ("with_required_keyword", []),
        ("decorated", [0, 1, 2, 3]),  # The server detects these when it calls the handler.
    ],
)
async def test_validate_request_accepts_matching_argument_counts(handler, expected_counts):
    accepted_counts = []
    async with otp.open_server(Server) as server:
        for count in range(4):
            try:
                validate_request(resolve_address(server), Cast(0, handler, [None] * count))
            except ProtocolError as error:
                assert f"Server.{handler}(" in str(error)
            else:
                accepted_counts.append(count)
    assert accepted_counts == expected_counts


@pytest.mark.parametrize("handler", [Server.decorated, Server.add, Server.add_concurrently])
@pytest.mark.parametrize("args", [(), (1, 2, 3)])
async def test_wrong_argument_count_behind_decorator_fails_only_the_request(handler, args, events):
    async with otp.open_server(Server) as server:
        with pytest.raises(TypeError, match=rf"Server\.{handler.__name__}\(\) (missing|takes)"):
            await server.call(handler, *args)
        server.cast(handler, *args)
        await wait_all_tasks_blocked()
        assert await server.call(Server.decorated, 1) == ("session", 1)
    assert events.get_drops() == [("unhandled", 1)]


async def test_unknown_keyword_behind_decorator_fails_only_the_request():
    async with otp.open_server(Server) as server:
        with pytest.raises(TypeError, match="unexpected keyword argument 'middle'"):
            await server.call(functools.partial(Server.add, middle=1), 1, 2)
        assert await server.call(Server.add, 1, 2) == 3


@pytest.mark.parametrize(
    ("handler", "args"), [(Server.add, (1, "text")), (Server.recurse_without_argument, (1,))]
)
async def test_type_error_inside_decorated_handler_is_a_crash(handler, args):
    async with otp.open_supervisor() as sup:
        server = await sup.start_child(Server)
        with pytest.raises(otp.ProcessExited) as caught:
            await server.call(handler, *args)
        assert isinstance(caught.value.reason, TypeError)
