import sys

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter, get_statuses


class V1(Counter):
    version = 1


class V2(otp.GenServer):
    version = 2

    def __init__(self, value=0):
        self.cents = value * 100

    def code_change(self, old_version, extra):
        if old_version == otp.sys.Downgrade(1):
            self.value = self.__dict__.pop("cents") // 100
        else:
            assert old_version == 1
            self.cents = self.__dict__.pop("value") * 100
        if extra == "fail":
            raise KeyError

    @otp.handler
    def get_value(self):
        return self.cents

    @otp.handler
    def get_version(self):
        return "new"

    def terminate(self, reason):
        terminate_reasons.append(reason)


terminate_reasons = []


async def test_change_code_preserves_pid_mailbox_and_callers():
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        ref = await supervisor.start_child(otp.child(V1, 3))
        pid = ref.pid
        await otp.sys.suspend(ref)
        pending_call = BackgroundCall(nursery, ref.call, Counter.get_value)
        await wait_all_tasks_blocked()
        with pytest.raises(KeyError):
            await otp.sys.change_code(ref, V2, extra="fail")
        state = await otp.sys.get_state(ref)
        assert (type(state), vars(state)) == (V1, {"value": 3})
        await otp.sys.change_code(ref, V2)
        await otp.sys.resume(ref)
        assert (await ref.call(V2.get_version), ref.pid) == ("new", pid)
        await otp.sys.suspend(ref)
        await otp.sys.change_code(ref, V1, downgrade=True)
        await otp.sys.resume(ref)
        assert await ref.call(Counter.increment) == 4
    assert pending_call.result == 300


async def test_change_code_applies_to_terminate_and_restarts():
    terminate_reasons.clear()
    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(otp.child(V1, 3))
        await otp.sys.suspend(ref)
        for invalid_class in (int, otp.Supervisor):
            with pytest.raises(TypeError):
                await otp.sys.change_code(ref, invalid_class)
        await otp.sys.change_code(ref, V2)
        await otp.stop(ref)
        assert terminate_reasons == [otp.NORMAL]
        assert await ref.call(Counter.get_value) == 300


SOURCE = """
    import trio
    import trio_otp as otp

    class Accumulator(otp.GenServer):
        version = {version}

        def __init__(self, fails_code_change=False):
            self.total, self.changes = 0, []
            self.fails_code_change = fails_code_change

        def code_change(self, old_version, extra):
            self.changes.append(old_version)
            if self.fails_code_change:
                raise KeyError

        @otp.handler
        async def add(self):
            await trio.sleep(0.001)
            self.total += 1
            return {version}, self.total

        @otp.handler
        def get_changes_v{version}(self):
            return self.changes

    async def job(log):
        log.append({version})
        await trio.sleep_forever()

    class App(otp.Supervisor, name="app"):
        def children(self):
            named = [otp.child(Accumulator, name=f"t{{n}}") for n in range({version})]
            return [Accumulator, *named]
"""


@pytest.fixture
def load_version(import_source):
    return lambda version: import_source(SOURCE.format(version=version))


async def test_upgrade_under_load_loses_no_call(load_version):
    old, log, replies = load_version(1).Accumulator, [], []
    nested = otp.supervisor(
        [otp.child(old, name="deep"), otp.child(load_version(1).job, log, name="job")], name="in"
    )

    async def send_calls():
        for _ in range(100):
            replies.append(await old.ref("deep").call(old.add))

    async with otp.open_supervisor([Counter, nested, sys.modules["live"].App]) as supervisor:
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(send_calls)
            await trio.sleep(0.25)
            module = load_version(2)
            assert await otp.sys.upgrade(supervisor, module) == 4
        assert await otp.sys.upgrade(supervisor, module) == 0
        assert sorted(total for _, total in replies) == list(range(1, 501))
        assert {version for version, _ in replies} == {1, 2}
        assert await old.ref("deep").call(module.Accumulator.get_changes_v2) == [1]
        assert list(get_statuses(otp.Supervisor.ref("app")).values()) == [
            "running",
            "running",
            "stopped",
        ]

        otp.send_exit("in", otp.KILL)
        await wait_all_tasks_blocked()
        assert await old.ref("deep").call(old.add) == (2, 1)
        assert log == [1, 2]


async def test_upgrade_with_failing_code_change_skips_server_and_raises(load_version):
    old = load_version(1).Accumulator
    children = [otp.child(old, True, name="a"), otp.child(old, name="b")]
    async with otp.open_supervisor(children) as supervisor:
        with pytest.raises(ExceptionGroup) as raised:
            await otp.sys.upgrade(supervisor, load_version(2))
        assert raised.value.exceptions[0].__notes__ == ["while upgrading root/a"]
        assert await old.ref("a").call(old.get_changes_v1) == []
        assert await old.ref("b").call(old.add) == (2, 1)
    with pytest.raises(otp.NoProcess):
        await otp.sys.upgrade(supervisor, sys.modules["live"])


async def test_change_code_applies_class_options_and_downgrade_survives_restart(load_version):
    old = load_version(1).Accumulator
    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(old)
        await otp.sys.upgrade(supervisor, load_version(2))
        await otp.sys.suspend(ref)
        await otp.sys.change_code(ref, old, downgrade=True)
        otp.send_exit(ref, otp.KILL)
        assert await ref.call(old.add) == (1, 1)

        class TransientServer(Counter, restart="transient"):
            pass

        await otp.sys.suspend(ref)
        await otp.sys.change_code(ref, TransientServer)
        assert __name__ in supervisor.which_children()[0].modules
        await otp.stop(ref)
        await wait_all_tasks_blocked()
        assert list(get_statuses(supervisor).values()) == ["stopped"]


async def test_upgrade_of_stale_subclass_or_busy_server_raises_and_changes_nothing(load_version):
    old = load_version(1).Accumulator

    class Derived(old, Counter):
        pass

    async with otp.open_supervisor(
        [otp.child(Derived, name="d"), otp.child(old, name="t")]
    ) as supervisor:
        for _ in range(2000):
            old.ref("t").cast(old.add)
        with pytest.raises(ExceptionGroup) as raised:
            await otp.sys.upgrade(supervisor, load_version(2), timeout=1)
        stale_error, timeout_error = raised.value.exceptions
        assert ("Accumulator" in str(stale_error), type(timeout_error)) == (
            True,
            otp.CallTimeout,
        )
        assert [await old.ref(name).call(old.get_changes_v1) for name in "dt"] == [[], []]


async def test_replace_state_on_supervisor_does_not_change_children():
    async with otp.open_supervisor([Counter]) as supervisor:
        await supervisor.terminate_child(Counter)
        await supervisor.delete_child(Counter)
        await otp.sys.replace_state(supervisor, lambda definition: None)
        assert supervisor.which_children() == []


async def test_terminate_added_by_class_assignment_is_called():
    reasons = []

    class TerminatingServer(otp.GenServer):
        def terminate(self, reason):
            reasons.append(reason)

    class SwitchingServer(otp.GenServer):
        def handle_cast(self, request):
            self.__class__ = TerminatingServer

    async with otp.open_server(SwitchingServer) as server:
        otp.cast(server, "switch")
        await otp.stop(server)
    assert reasons == [otp.NORMAL]


BANK_SOURCE = """
    import trio
    import trio_otp as otp

    class InsufficientFunds(Exception):
        pass

    class Base(otp.GenServer):
        def format_result(self):
            return "ok"

    class Bank(Base):
        @otp.handler(raises=InsufficientFunds)
        async def withdraw(self):
            await trio.sleep(1)
            raise InsufficientFunds

        @otp.handler(raises=InsufficientFunds, concurrent=True)
        async def withdraw_concurrently(self):
            await trio.sleep(1)
            raise InsufficientFunds

        @otp.handler(concurrent=True)
        async def fetch_statement(self):
            await trio.sleep(1)
            return super().format_result()

        @otp.handler
        def fetch_statement_in_helper(self):
            self.start_soon(self.reply_with_statement, otp.current_caller())
            return otp.NoReply()

        async def reply_with_statement(self, caller):
            await trio.sleep(1)
            caller.reply(super().format_result())
"""


@pytest.mark.parametrize("handler_name", ["withdraw", "withdraw_concurrently"])
async def test_upgrade_preserves_raises_option_of_running_and_queued_requests(
    handler_name, import_source
):
    old_class = import_source(BANK_SOURCE).Bank
    handler = getattr(old_class, handler_name)
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        bank = await supervisor.start_child(old_class)
        pid = bank.pid
        bank.cast(handler)
        calls = [BackgroundCall(nursery, bank.call, handler) for _ in range(2)]
        await trio.sleep(0.5)
        # From here on the old code raises the new class, through the module's globals.
        module = import_source(BANK_SOURCE)
        assert await otp.sys.upgrade(supervisor, module) == 1
        await trio.sleep(9)
        assert pid.alive
        with pytest.raises(module.InsufficientFunds):
            await bank.call(handler)
    assert [type(call.result) for call in calls] == [module.InsufficientFunds] * 2


async def test_reload_without_upgrade_preserves_raises_option(import_source):
    old_class = import_source(BANK_SOURCE).Bank
    async with otp.open_server(old_class) as bank:
        module = import_source(BANK_SOURCE)
        with pytest.raises(module.InsufficientFunds):
            await bank.call(old_class.withdraw)


@pytest.mark.parametrize("handler_name", ["fetch_statement", "fetch_statement_in_helper"])
async def test_upgrade_preserves_super_in_running_task(handler_name, import_source):
    old_class = import_source(BANK_SOURCE).Bank
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        bank = await supervisor.start_child(old_class)
        pid = bank.pid
        call = BackgroundCall(nursery, bank.call, getattr(old_class, handler_name))
        await trio.sleep(0.5)
        module = import_source(BANK_SOURCE)
        assert await otp.sys.upgrade(supervisor, module) == 1
        await trio.sleep(9)
        assert (call.result, bank.pid) == ("ok", pid)
        assert isinstance(await otp.sys.get_state(bank), module.Bank)


async def test_postponed_code_change_holds_later_messages_for_new_code(import_source):
    old_class = import_source(BANK_SOURCE).Bank
    async with otp.open_server(old_class) as bank, trio.open_nursery() as nursery:
        bank.cast(old_class.fetch_statement)
        await wait_all_tasks_blocked()
        module = import_source(BANK_SOURCE)
        upgrade = BackgroundCall(nursery, otp.sys.upgrade, bank, module)
        await trio.sleep(0.5)
        state = await otp.sys.get_state(bank)
        assert (type(state), trio.current_time()) == (module.Bank, 1)
    assert (upgrade.result, upgrade.end_time) == (1, 1)


async def test_postponed_code_change_is_abandoned_at_its_timeout(import_source):
    old_class = import_source(BANK_SOURCE).Bank
    async with otp.open_server(old_class) as bank:
        bank.cast(old_class.fetch_statement)
        await wait_all_tasks_blocked()
        with pytest.raises(ExceptionGroup) as caught:
            await otp.sys.upgrade(bank, import_source(BANK_SOURCE), timeout=0.5)
        assert caught.group_contains(otp.CallTimeout)
        assert type(await otp.sys.get_state(bank)) is old_class
        assert trio.current_time() == 0.5
        await trio.sleep(9)
        assert type(await otp.sys.get_state(bank)) is old_class


async def test_postponed_code_change_does_not_block_helper_that_calls_its_server(import_source):
    self_call = "await Bank.ref(otp.self_pid()).call(Bank.fetch_statement)"
    source = BANK_SOURCE.replace("caller.reply(", f"{self_call}; caller.reply(")
    old_class = import_source(source).Bank
    async with otp.open_server(old_class) as bank, trio.open_nursery() as nursery:
        call = BackgroundCall(nursery, bank.call, old_class.fetch_statement_in_helper)
        await wait_all_tasks_blocked()
        assert await otp.sys.upgrade(bank, import_source(source)) == 1
    assert (call.result, trio.current_time()) == ("ok", 2)


async def test_kill_fails_postponed_code_change(import_source):
    old_class = import_source(BANK_SOURCE).Bank
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        bank = await supervisor.start_child(old_class)
        bank.cast(old_class.fetch_statement)
        await wait_all_tasks_blocked()
        module = import_source(BANK_SOURCE)
        upgrade = BackgroundCall(nursery, otp.sys.upgrade, supervisor, module)
        await trio.sleep(0.5)
        otp.send_exit(bank, otp.KILL)
        assert type(await otp.sys.get_state(bank)) is module.Bank
    assert (upgrade.result, upgrade.end_time) == (0, 0.5)
