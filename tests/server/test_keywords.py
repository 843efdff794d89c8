"""Keyword arguments through `functools.partial`."""

from functools import partial

import pytest
import trio

import trio_otp as otp


class Store(otp.GenServer):
    def __init__(self):
        self.entries = []

    @otp.handler(raises=KeyError)
    def put(self, key, value=None, *, ttl=0):
        if key is None:
            raise KeyError(key)
        self.entries.append((key, value, 10 / ttl if ttl == "crash" else ttl))
        return self.entries[-1]

    @otp.handler(concurrent=True)
    async def put_concurrently(self, key, value=None, *, ttl=0):
        await trio.sleep(1)
        return self.put(key, value, ttl=ttl)

    @otp.handler(cancel_with_caller=True)
    def put_unless_late(self, key, value=None, *, ttl=0):
        return self.put(key, value, ttl=ttl)

    @otp.handler
    def echo(self, /, **keywords):
        return keywords


METHODS = [Store.put, Store.put_concurrently, Store.put_unless_late]


@pytest.mark.parametrize("method", METHODS)
async def test_call_cast_and_cast_wait_pass_keywords(method):
    async with otp.open_server(Store) as store:
        assert await store.call(partial(method, ttl=5), "a", 1) == ("a", 1, 5)
        assert await store.call(partial(partial(method, ttl=5), key="b")) == ("b", None, 5)
        assert await store.call(partial(method), "c") == ("c", None, 0)
        store.cast(partial(method, ttl=6), "d")
        await trio.sleep(2)
        await store.cast_wait(partial(method, value=7), "e")
        await trio.sleep(2)
        assert (await otp.sys.get_state(store)).entries[3:] == [("d", None, 6), ("e", 7, 0)]


async def test_keywords_do_not_collide_with_call_options():
    keywords = {"timeout": 1, "self": 2, "function": 3, "not an identifier": 4}
    async with otp.open_server(Store) as store:
        assert await store.call(partial(Store.echo, **keywords), timeout=9) == keywords


async def test_override_receives_keywords():
    class Subclass(Store):
        def put(self, key, value=None, *, ttl=0):
            return "override", ttl

    async with otp.open_server(Subclass) as store:
        assert await store.call(partial(Store.put, ttl=5), "a") == ("override", 5)


@pytest.mark.parametrize("method", METHODS)
async def test_invalid_keyword_fails_request_and_not_server(method, events):
    async with otp.open_server(Store) as store:
        pid, name = store.pid, method.__name__
        with pytest.raises(TypeError, match=rf"Store\.{name} cannot take .*'tll'"):
            await store.call(partial(method, tll=5), "a")
        store.cast(partial(method, key="a"), "a")
        await trio.sleep(2)
        assert store.pid == pid
    [drop] = events.get_by_type(otp.events.MessagesDropped)
    assert (drop.cause, drop.message_types) == ("unhandled", {name: 1})
    assert "multiple values for argument 'key'" in drop.detail


async def test_invalid_partial_raises_type_error():
    store = Store.ref("store")
    with pytest.raises(TypeError, match="pass positional arguments after the partial"):
        store.cast(partial(Store.put, "a"))
    with pytest.raises(TypeError, match="is not a handler"):
        store.cast(partial(Store.__init__, ttl=1))


async def test_errors_and_reports_name_handler(events):
    async with otp.open_supervisor([otp.child(Store, name="store")]):
        store = Store.ref("store")
        with pytest.raises(KeyError):
            await store.call(partial(Store.put, ttl=5), None)
        with pytest.raises(otp.CallTimeout, match=r"\(Store\.put_concurrently\)"):
            await store.call(partial(Store.put_concurrently, ttl=5), "a", timeout=0.5)
        with pytest.raises(otp.ProcessExited):
            await store.call(partial(Store.put, ttl="crash"), "a", 1)
    crash = events.get_by_type(otp.events.ProcessEnded)[0]
    assert crash.details[0] == "last message: put(str, int, ttl=str)"
