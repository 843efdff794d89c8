"""User code works even if its deferred annotations (PEP 649) cannot be evaluated."""

import functools
import sys

import pytest

import trio_otp as otp

pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14"
)

SOURCE = """
    import contextlib, functools
    from typing import TYPE_CHECKING
    import trio
    import trio_otp as otp

    if TYPE_CHECKING:
        from decimal import Decimal

    def decorate(function):
        @functools.wraps(function)
        async def wrapper(*args, **kwargs):
            return await function(*args, **kwargs)
        return wrapper

    class Account(otp.GenServer):
        def __init__(self, balance: HINT = 0) -> None:
            self.balance = balance

        @classmethod
        def child_spec(cls, balance: HINT = 0) -> HINT:
            return otp.child(cls, balance)

        @contextlib.asynccontextmanager
        async def lifespan(self) -> HINT:
            yield

        def init(self) -> HINT: ...
        def handle_call(self, request: HINT, caller: HINT) -> HINT: ...
        def handle_cast(self, request: HINT) -> HINT: ...
        def handle_info(self, message: HINT) -> HINT: ...
        def handle_continue(self, value: HINT) -> HINT: ...
        def code_change(self, old_version: HINT, extra: HINT) -> HINT: ...
        def format_status(self, reason: HINT) -> HINT: ...
        def terminate(self, reason: HINT) -> HINT: ...

        @otp.handler
        def add_amount(self, amount: HINT) -> HINT:
            return self.balance + amount

        @otp.handler(concurrent=True, raises=KeyError)
        @decorate
        async def echo_amount(self, amount: HINT) -> HINT:
            return amount

    class Bank(otp.Supervisor):
        def __init__(self, balance: HINT) -> None:
            self.balance = balance

        def children(self) -> HINT:
            return [otp.child(Account, self.balance, name="account")]

    async def run_job(amount: HINT, task_status: HINT = trio.TASK_STATUS_IGNORED) -> HINT:
        task_status.started(amount)

    decorated_job = decorate(run_job)

    class Job:
        async def __call__(self, amount: HINT, task_status: HINT) -> HINT:
            task_status.started(amount)

    def accept_value(value: HINT) -> HINT:
        return True

    class LaterClass: ...
"""


@pytest.fixture(
    params=["Decimal", "list[LaterClass]", "trio.MissingAttribute"],
    ids=["type_checking_import", "later_class", "missing_attribute"],
)
def module(request, import_source):
    return import_source(SOURCE.replace("HINT", request.param))


async def test_server_and_supervisor_with_deferred_annotations_run(module):
    async with otp.open_supervisor([otp.child(module.Bank, 1)]):
        account = module.Account.ref("account")
        assert await account.call(module.Account.add_amount, 2) == 3
        assert await account.call(module.Account.echo_amount, 2) == 2
        await otp.sys.suspend(account)
        await otp.sys.change_code(account)
        await otp.sys.resume(account)
        with pytest.raises(otp.ProcessExited) as raised:
            await account.call(module.Account.add_amount, "text")
        assert type(raised.value.reason) is TypeError


async def test_function_children_with_deferred_annotations_run(module):
    async with otp.open_supervisor() as supervisor:
        for function in (module.run_job, module.decorated_job, module.Job()):
            assert await supervisor.start(function, 1) == 1
            assert await supervisor.start(functools.partial(function, 2)) == 2
        assert await otp.spawn(module.run_job, 3).wait() is otp.NORMAL


async def test_hook_and_predicate_with_deferred_annotations_run(module):
    with otp.events.subscribe(module.accept_value):
        async with otp.open_mailbox() as own_pid:
            otp.send(own_pid, "hello")
            assert await otp.receive(module.accept_value) == "hello"


def test_wrong_arguments_with_deferred_annotations_raise_type_error(module):
    for target in (module.Bank, module.run_job, module.Job()):
        with pytest.raises(TypeError, match="argument"):
            otp.child(target)


async def test_dataclass_server_with_deferred_annotations_rolls_back(import_source):
    module = import_source(
        """
        import dataclasses
        from typing import TYPE_CHECKING
        import trio_otp as otp

        if TYPE_CHECKING:
            from decimal import Decimal

        @dataclasses.dataclass
        class Account(otp.GenServer):
            balance: Decimal
        """
    )

    def mutate_and_fail(account):
        account.balance = 2
        raise KeyError

    async with otp.open_server(module.Account, 1) as ref:
        with pytest.raises(KeyError):
            await otp.sys.replace_state(ref, mutate_and_fail)
        assert (await otp.sys.get_state(ref)).balance == 1
