"""Common Python class idioms work in a GenServer subclass."""

import abc
import contextlib
import copy
import functools
from dataclasses import dataclass
from typing import Generic, TypeVar

import pytest
import trio

import trio_otp as otp
from tests.helpers.actors import Counter

T = TypeVar("T")


async def test_genserver_private_attributes_do_not_collide_with_library():
    class Router(Counter):
        _checks = _spec = None

        def init(self):
            self._table, self._handlers, self._names = {}, [], None

    async with otp.open_server(Router) as ref:
        assert await ref.call(Counter.increment) == 1
        await otp.stop(ref)


async def test_genserver_supports_dataclass_and_generic():
    @dataclass(slots=True)
    class Document(otp.GenServer, Generic[T], restart="transient"):
        version: int
        title: T
        shutdown: int = 0

        @otp.handler
        def get(self):
            return self.title

    assert otp.child(Document, 1, "").restart == "transient"
    async with otp.open_server(Document[str], 1, "title") as ref:
        assert await ref.call(Document.get) == "title"


async def test_child_accepts_callable_object():
    @dataclass
    class Job:
        runs: list

        async def __call__(self):
            self.runs.append(otp.self_pid().path)
            await trio.sleep_forever()

    async with otp.open_supervisor([job := Job([])]):
        assert job.runs == ["root/Job"]


def test_child_rejects_abstract_class():
    class Base(otp.GenServer, abc.ABC):
        @abc.abstractmethod
        def work(self): ...

    with pytest.raises(TypeError, match=r"Base.*abstract"):
        otp.child(Base)


def test_class_options_are_inherited_and_must_be_keywords():
    class Job(otp.GenServer, restart="temporary", shutdown=60):
        pass

    class Logged(otp.GenServer, shutdown=1):
        pass

    class Both(Logged, Job):
        pass

    assert (otp.child(Both).restart, otp.child(Both).shutdown) == ("temporary", 1)
    with pytest.raises(TypeError, match=r"restart.*keyword"):
        type("Invalid", (otp.GenServer,), {"restart": "temporary"})
    mixin = type("Mixin", (), {"terminate": lambda self, reason: None})
    with pytest.raises(TypeError, match=r"Mixin.*GenServer"):
        type("Invalid", (otp.GenServer, mixin), {})


async def test_spec_trap_exit_overrides_class_attribute():
    class TrappingServer(Counter):
        trap_exit = True

    async with otp.open_mailbox():
        pid = (await otp.start(TrappingServer, trap_exit=False)).pid
        otp.send_exit(pid, "oops")
        assert await pid.wait() == "oops"


def decorate_without_wraps(function):
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


async def test_handler_supports_decorator_without_wraps():
    class Base(otp.GenServer):
        @otp.handler
        @decorate_without_wraps
        async def read(self):
            return "read"

        @otp.handler
        @decorate_without_wraps
        async def wipe(self):
            return "wipe"

    class Derived(Base):
        @decorate_without_wraps
        async def read(self):
            return "derived read"

    @decorate_without_wraps
    async def run_service(task_status):
        task_status.started(42)

    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(Derived)
        assert [await ref.call(Base.wipe), await ref.call(Base.read)] == ["wipe", "derived read"]
        assert await supervisor.start(run_service) == 42
        with pytest.raises(TypeError, match="task_status"):
            await supervisor.start(trio.sleep, 1)


async def test_handle_call_supports_singledispatch():
    class DispatchingServer(otp.GenServer):
        @functools.singledispatchmethod
        def handle_call(self, request, caller):
            return otp.Reply("default")

        @handle_call.register
        def _(self, request: int, caller):
            return otp.Reply("int")

    async with otp.open_server(DispatchingServer) as ref:
        assert [await otp.call(ref, 1), await otp.call(ref, "")] == ["int", "default"]


async def test_patched_handler_is_used_by_new_servers(monkeypatch):
    monkeypatch.setattr(Counter, "get_value", lambda self: "patched")
    async with otp.open_server(Counter) as ref:
        assert await ref.call(Counter.get_value) == "patched"


async def test_lifespan_can_open_mailbox():
    class MailboxServer(Counter):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            async with otp.open_mailbox():
                yield

    async with otp.open_server(MailboxServer, 3) as ref:
        assert (await otp.sys.get_state(ref)).value == 3


@pytest.mark.parametrize(
    "error",
    [
        otp.ProcessExited(None, "why", begun=False),
        otp.StartFailed("a/b", "b", "why"),
        otp.AlreadyStarted("name", None),
        otp.ChildError("no", "running"),
    ],
)
def test_error_copy_preserves_type_message_and_fields(error):
    copied = copy.copy(error)
    assert (type(copied), str(copied), vars(copied)) == (type(error), str(error), vars(error))
