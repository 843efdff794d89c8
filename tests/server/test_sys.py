import collections
import contextvars
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

import pytest
import trio

import trio_otp as otp
from tests.helpers.actors import Counter, FlakyServer, capture_result, wait_forever
from trio_otp import sys


async def test_get_status_reports_ancestors_state_and_context():
    contextvars.ContextVar("request").set(7)
    inner = otp.supervisor([otp.child(Counter, 3, name="c", debug=["log"])], name="inner")
    async with otp.open_supervisor([inner]) as top:
        await sys.suspend("c")
        status = await sys.get_status("c")
        assert status.ancestors == (otp.whereis("inner"), top.pid)
        assert (status.pid, status.parent) == (otp.whereis("c"), otp.whereis("inner"))
        assert (status.status, status.debug, status.state) == ("suspended", ("log",), {"value": 3})
        assert status.context["request"] == 7
        assert not any(name.startswith("trio_otp") for name in status.context)
        status = await sys.get_status("inner")
        assert (status.status, status.state["strategy"]) == ("running", "one_for_one")
        assert [child.id for child in status.state["children"]] == ["c"]


async def test_format_status_applies_to_get_status_and_crash_report(caplog):
    class CustomStatusServer(Counter):
        async def format_status(self, reason):
            return f"{reason} view"

    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(CustomStatusServer)
        assert (await sys.get_status(ref)).state == "normal view"
        await capture_result(ref.call(Counter.crash))
    assert "state: 'terminate view'" in caplog.text


async def test_trace_log_file_and_statistics_record_messages(capsys, tmp_path):
    file = tmp_path / "trace.log"
    async with otp.open_server(Counter, debug=["statistics", file]) as ref:
        await sys.trace(ref)
        await sys.log(ref, 3)
        ref.cast(Counter.increment, 2)
        await ref.call(Counter.sleep, 2)
        otp.send(ref, "hello")
        expected = [
            "got cast increment(2)",
            "new state {'value': 2}",
            "got call sleep(2) from a task",
            "sent 'slept' to a task, new state {'value': 2}",
            "got message 'hello'",
            "new state {'value': 2}",
        ]
        assert await sys.get_log(ref) == expected[-3:]
        assert await sys.get_statistics(ref) == sys.Statistics(0, 2, 3, 1, 2)
        assert (await sys.get_status(ref)).debug == ("trace", "log", "log_to_file", "statistics")
        await sys.no_debug(ref)
        await ref.call(Counter.get_value)
        assert (await sys.get_status(ref)).debug == ()
        assert (await sys.get_statistics(ref), await sys.get_log(ref)) == (None, [])
    lines = [f"*DBG* <Pid 1 Counter> {event}" for event in expected]
    assert capsys.readouterr().out.splitlines() == file.read_text().splitlines() == lines


async def test_debug_options_are_disabled_independently(tmp_path):
    async with otp.open_supervisor(debug=["trace"]) as supervisor:
        await sys.trace(supervisor, False)
        await sys.log(supervisor)
        await sys.statistics(supervisor)
        await sys.log_to_file(supervisor, tmp_path / "log")
        await supervisor.start_child(Counter)
        assert (await sys.get_statistics(supervisor)).messages_in == 1
        with pytest.raises(FileNotFoundError):
            await sys.log_to_file(supervisor, tmp_path / "missing" / "log")
        await sys.log(supervisor, False)
        await sys.statistics(supervisor, False)
        assert (await sys.get_status(supervisor)).debug == ("log_to_file",)
        await sys.log_to_file(supervisor, None)
        assert (await sys.get_status(supervisor)).debug == ()


async def test_debug_log_is_included_in_crash_report(caplog):
    async with otp.open_supervisor([otp.child(Counter, name="c", debug=["log"])]):
        await capture_result(Counter.ref("c").call(Counter.increment, "secret"))
    assert "log: got call increment('secret')" in caplog.text


@dataclass(slots=True)
class Account:
    entries: list = field(default_factory=list)


class Ledger(otp.GenServer):
    __slots__ = ("accounts", "extra", "queue")

    def __init__(self):
        self.accounts = {"a": (Account([1]), {1})}
        self.queue = deque([1])


async def test_replace_state_failure_rolls_back_nested_state():
    def mutate_state(ledger):
        account, tags = ledger.accounts.pop("a")
        account.entries.append(2)
        account.entries = None
        tags.clear()
        ledger.queue.append(ledger)
        ledger.extra = True
        raise KeyError

    async with otp.open_server(Ledger) as ref:
        with pytest.raises(KeyError):
            await sys.replace_state(ref, mutate_state)
        assert (await sys.get_status(ref)).state == {
            "accounts": {"a": (Account([1]), {1})},
            "queue": deque([1]),
        }


async def test_replace_state_accepts_new_instance():
    async with otp.open_server(Counter) as ref:
        before = await sys.get_state(ref)
        assert (await sys.replace_state(ref, lambda old: Counter(old.value + 9))).value == 9
        with pytest.raises(TypeError, match=r"\bint\b"):
            await sys.replace_state(ref, lambda old: 1)
        assert (before.value, await ref.call(Counter.get_value)) == (0, 9)


async def test_replace_state_on_supervisor_changes_restart_limit():
    def make_limit_setter(limit):
        return lambda definition: setattr(definition, "max_restarts", limit)

    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_supervisor([otp.child(wait_forever, name="a")]) as supervisor:
            with pytest.raises(ValueError, match="max_restarts"):
                await sys.replace_state(supervisor, make_limit_setter(-1))
            assert (await sys.get_state(supervisor)).max_restarts == 3
            await sys.replace_state(supervisor, make_limit_setter(0))
            otp.send_exit("a", otp.KILL)
            await trio.sleep(1)


async def test_supervisor_with_debug_options_reports_start_failure():
    with pytest.raises(otp.StartFailed):
        async with otp.open_dynamic_supervisor(
            [(FlakyServer, lambda: True, None, 1)], debug=["log"]
        ):
            pass
    assert trio.current_time() == 1


class ReadOnlyDict(dict):
    def reject_write(self, *args):
        raise TypeError("read-only")

    clear = update = __setitem__ = __delitem__ = reject_write


class ReadOnlyList(list):
    clear = extend = append = __setitem__ = ReadOnlyDict.reject_write


class MultiValueDict(dict):
    """Stores a list per key and reads back its last item, as web frameworks' form types do."""

    def __getitem__(self, key):
        return super().__getitem__(key)[-1]

    def __iter__(self):
        return super().__iter__()

    def update(self, other):
        for key, value in other.items():
            self.setdefault(key, []).append(value)


async def run_failing_change(ref, operation, mutate_state):
    """Run `mutate_state` and then raise, inside `replace_state` or `change_code`."""

    def mutate_and_fail(server, *args):
        mutate_state(server)
        raise ValueError("rejected")

    await sys.suspend(ref)
    with pytest.raises(ValueError, match="rejected"):
        if operation == "replace_state":
            await sys.replace_state(ref, mutate_and_fail)
        else:
            await sys.change_code(ref, type("V2", (Counter,), {"code_change": mutate_and_fail}))
    await sys.resume(ref)


with_each_operation = pytest.mark.parametrize("operation", ["replace_state", "change_code"])


@with_each_operation
@pytest.mark.parametrize(
    "make_container",
    [lambda: ReadOnlyDict(a=1), lambda: ReadOnlyList([1]), lambda: MultiValueDict(a=[1, 2])],
    ids=["ReadOnlyDict", "ReadOnlyList", "MultiValueDict"],
)
async def test_rollback_leaves_container_subclass_intact(make_container, operation):
    state = [[1], make_container(), [1]]

    def append_items(server):
        server.value[0].append(2)
        server.value[2].append(2)

    async with otp.open_server(Counter, state) as ref:
        await run_failing_change(ref, operation, append_items)
        assert await ref.call(Counter.get_value) == [[1], make_container(), [1]]


@with_each_operation
@pytest.mark.parametrize(
    "mapping_type", [dict, OrderedDict, collections.Counter, partial(defaultdict, int)]
)
async def test_rollback_restores_standard_mapping_in_order(mapping_type, operation):
    def mutate_mapping(server):
        server.value["a"] = server.value.pop("a") + 1
        server.value["c"] = 3

    mapping = mapping_type({"a": 1, "b": 2})
    async with otp.open_server(Counter, mapping) as ref:
        await run_failing_change(ref, operation, mutate_mapping)
        assert await ref.call(Counter.get_value) is mapping
    assert list(mapping.items()) == [("a", 1), ("b", 2)]
