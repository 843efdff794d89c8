"""Invalid usage raises at the call site, with a message that names the cause."""

import math
from dataclasses import dataclass
from functools import partial

import pytest
import trio

import trio_otp as otp
from tests.helpers.actors import Counter, capture_result, wait_forever


class Other(otp.GenServer):
    @otp.handler
    def get(self):
        pass

    def plain(self):
        pass


def define_class(base=otp.GenServer, namespace=None, **keywords):
    return type("Defined", (base,), namespace or {}, **keywords)


async def undecorated_lifespan(self):
    yield


class InvalidSpecServer(Counter):
    @classmethod
    def child_spec(cls):
        return {"id": "x"}


ref = Counter.ref("c")
INVALID_USAGES = [
    (lambda: otp.child(wait_forever()), "coroutine"),
    (lambda: otp.child(Counter(0)), "class"),
    (lambda: otp.child(define_class), "define_class"),
    (lambda: otp.child(print), "async"),
    (lambda: otp.child(dict), "GenServer"),
    (lambda: otp.child(otp.GenServer), "(?i)subclass"),
    (lambda: otp.child(Counter, 1, 2), "Counter.*argument"),
    (lambda: otp.child(Other, 1), "Other.*argument"),
    (lambda: otp.child(trio.sleep), "seconds"),
    (lambda: otp.child(otp.child(wait_forever), 1), "argument"),
    (lambda: otp.child(InvalidSpecServer), "child_spec"),
    (lambda: otp.child(Counter, value=1), "value.*partial"),
    (lambda: otp.child(wait_forever, restart="always"), "restart.*permanent"),
    (lambda: otp.child(wait_forever, shutdown="soon"), "shutdown.*brutal_kill"),
    (lambda: otp.child(wait_forever, shutdown=-1), "shutdown"),
    (lambda: otp.child(wait_forever, shutdown=math.nan), "shutdown"),
    (lambda: otp.child(wait_forever, start_timeout=None), "start_timeout"),
    (lambda: otp.child(wait_forever, id=[]), "hashable"),
    (lambda: otp.child(wait_forever, name=Counter), "name.*Via"),
    (lambda: otp.child(wait_forever, mailbox_size=0), "mailbox_size"),
    (lambda: otp.child(wait_forever, mailbox_size=1.5), "mailbox_size"),
    (lambda: otp.child(Counter, debug="trace"), "debug.*list"),
    (lambda: otp.child(Counter, debug=["loud"]), "debug.*trace"),
    (lambda: otp.child(wait_forever, debug=["trace"]), "debug"),
    (lambda: otp.child(wait_forever, significant=True), "significant"),
    (lambda: otp.child(wait_forever, backoff=1), "Backoff"),
    (
        lambda: otp.child(wait_forever, backoff=otp.Backoff(), restart="temporary"),
        "no restarts for backoff=",
    ),
    (lambda: otp.Backoff(initial=0), "initial"),
    (lambda: otp.Backoff(maximum=math.nan), "maximum"),
    (lambda: otp.Backoff(factor=0.5), "factor"),
    (lambda: otp.Backoff(jitter=2), "jitter"),
    (lambda: otp.Backoff(max_attempts=0), "max_attempts"),
    (lambda: otp.open_supervisor([wait_forever, wait_forever]), "wait_forever"),
    (lambda: otp.open_supervisor(otp.child(wait_forever)), "list"),
    (lambda: otp.open_supervisor(strategy="any"), "strategy"),
    (lambda: otp.open_supervisor(max_seconds=0), "max_seconds"),
    (lambda: otp.open_supervisor(restart="transient"), "restart"),
    (lambda: otp.open_dynamic_supervisor(strategy="one_for_all"), "strategy"),
    (lambda: otp.open_server(Counter, restart="transient"), "restart"),
    (lambda: define_class(restart="often"), "restart"),
    (lambda: define_class(otp.Supervisor, max_restarts=-1), "max_restarts"),
    (lambda: define_class(namespace={"init": otp.handler(lambda self: 0)}), "init.*GenServer"),
    (lambda: define_class(namespace={"init": lambda self, arg: 0}), "__init__"),
    (lambda: define_class(namespace={"lifespan": undecorated_lifespan}), "asynccontextmanager"),
    (lambda: otp.handler(staticmethod(wait_forever)), "method"),
    (lambda: otp.handler(raises=KeyboardInterrupt), "raises.*Exception"),
    (lambda: otp.handler(concurrent=True)(define_class), "async def"),
    (lambda: otp.Timeout(math.nan), "nan"),
    (lambda: otp.call("c", Counter.get_value), "handler"),
    (lambda: otp.cast("c", Counter.get_value), "handler"),
    (lambda: ref.cast(partial(Counter.increment, 1)), "positional"),
    (lambda: define_class(otp.Supervisor, {"init": lambda self: []}), "children"),
    (lambda: define_class(otp.Supervisor, {"children": []}), "children"),
    (lambda: otp.supervisor(trap_exit=False), "trap_exit"),
    (lambda: otp.Global([]), "unhashable"),
    (lambda: otp.Remote("name", 2), "str"),
    (lambda: otp.Backoff(max_attempts=1.5), "max_attempts"),
    (lambda: otp.child(otp.run_program, "ls -l", name="ls"), "list"),
    (lambda: otp.Via({}, "key"), "(?i)registry"),
    (lambda: otp.Via(otp.Registry(), []), "unhashable"),
    (lambda: otp.Registry("many"), "keys"),
    (lambda: ref.cast(Other.plain), "Other.plain.*handler"),
    (lambda: ref.cast(Other.get), "Other.get.*Counter"),
    (lambda: ref.cast(Counter().get_value), "instance"),
    (lambda: ref.cast("get"), "otp.call"),
    (lambda: ref.cast(["get"]), "otp.call"),
    (lambda: ref.call(Counter.get_value, timeout=math.nan), "timeout"),
    (lambda: otp.call("c", 1, timeout=-1), "timeout"),
    (lambda: otp.call("c", 1, timeout=None), "timeout"),
    (lambda: otp.cast(Counter, 1), "address"),
    (lambda: otp.cast(None, 1), "address"),
    (lambda: otp.spawn(wait_forever), "spawn"),
    (lambda: otp.spawn(Counter), "otp.start"),
    (lambda: otp.start(Counter), "start"),
    (lambda: otp.send_after("c", 1, 1), "timer|send_after"),
    (lambda: otp.send_after("c", 1, -1), "-1"),
    (lambda: otp.send_interval("c", 1, 0), "interval"),
    (lambda: otp.register(otp.Global("g")), "Global"),
    (lambda: otp.events.subscribe(wait_forever).__enter__(), "hook"),
    (otp.self_pid, "self_pid"),
    (otp.receive, "receive"),
    (otp.current_caller, "server"),
    (lambda: Counter().start_soon(wait_forever), "server"),
]


@pytest.mark.parametrize(
    ("invalid_usage", "pattern"), INVALID_USAGES, ids=[pattern for _, pattern in INVALID_USAGES]
)
async def test_invalid_usage_raises_error_that_names_cause(invalid_usage, pattern):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=pattern):
        await invalid_usage()


async def test_invalid_usage_in_running_tree_raises_error_that_names_cause():
    async def start_helper_on_other_instance():
        Counter().start_soon(wait_forever)

    block = otp.open_supervisor()
    async with block as supervisor, otp.open_mailbox():
        server = await supervisor.start_child(Counter)
        error = await server.call(Counter.run_function, lambda: capture_result(otp.receive()))
        assert "handle_info" in str(error)
        error = await server.call(
            Counter.run_function, lambda: capture_result(start_helper_on_other_instance())
        )
        assert "start_soon" in str(error)
        with pytest.raises(TypeError, match="predicate"):
            await otp.receive("hello")
        with pytest.raises(TypeError, match="start_child"):
            supervisor.start_soon(Counter)
        with pytest.raises(TypeError, match="hashable"):
            await supervisor.terminate_child([])
        with pytest.raises(RuntimeError, match="once"):
            await block.__aenter__()
        assert "async" in str(await otp.spawn(lambda: None).wait())


def test_debug_option_accepts_unhashable_path(tmp_path):
    @dataclass
    class LogPath:
        def __fspath__(self):
            return str(tmp_path / "log")

    assert otp.child(Counter, debug=[LogPath()]).debug == (tmp_path / "log",)
