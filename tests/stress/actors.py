"""The processes in a random tree. They report starts and messages to the current `TreeModel`."""

import contextlib
from contextvars import ContextVar
from dataclasses import dataclass, field

import trio

import trio_otp as otp
from tests.helpers.faults import UnprintableValue

current_model = ContextVar("current_model")
SERVER_KINDS = ("server", "terminating", "lifespan", "no_init", "no_init_terminating")
FUNCTION_KINDS = ("function", "graceful_function")
PARENT_KINDS = ("supervisor", "dynamic", "block")


@dataclass
class Node:
    label: str
    kind: str
    options: dict = field(default_factory=dict)
    policy: dict = field(default_factory=dict)
    start_seconds: float = 0
    stop_seconds: float = 0
    failed_starts: tuple = ()  # 1-based indexes of the instances that fail to start
    children: list = field(default_factory=list)  # of a "keyed" node: one for each key
    keyed_supervisor: str | None = None  # its label, if `label` is a key

    @property
    def address(self):
        return otp.Keyed(self.keyed_supervisor, self.label) if self.keyed_supervisor else self.label

    def make_spec(self):
        options = {"name": self.label, **self.options}
        if self.kind == "supervisor":
            return otp.supervisor(self.make_child_specs(), **self.policy, **options)
        if self.kind == "dynamic":
            return otp.dynamic_supervisor(self.make_child_specs(), **self.policy, **options)
        if self.kind == "keyed":
            template = otp.child(TARGETS[self.children[0].kind], **self.children[0].options)
            return otp.keyed_supervisor(template, **self.policy, **options)
        return otp.child(
            TARGETS[self.kind], self.label if self.kind in SERVER_KINDS else self, **options
        )

    def make_child_specs(self):
        return [child.make_spec() for child in self.children]


class InjectedError(Exception):
    pass


class UnprintableInjectedError(UnprintableValue, InjectedError):
    pass


def create_error(kind):
    # The "lifespan" kind has a nursery of its own. trio calls repr on an exception that leaves a
    # nursery, and does not survive a failure there.
    is_unprintable = "repr" in current_model.get().faults and kind != "lifespan"
    return UnprintableInjectedError() if is_unprintable else InjectedError()


async def sleep_if_nonzero(seconds):
    if seconds:
        await trio.sleep(seconds)


async def simulate_start(node):
    start_count = current_model.get().record_start(node.label)
    await sleep_if_nonzero(node.start_seconds)
    if start_count in node.failed_starts:
        raise create_error(node.kind)


class BaseServer(otp.GenServer):
    def __init__(self, label=None):
        self.node = current_model.get().nodes[label]
        if "repr" in current_model.get().faults:
            self.unprintable_field = UnprintableValue()

    @otp.handler
    async def work(self, message, action, other_label):
        model = current_model.get()
        model.record_handled(self.node.label, message)
        try:
            return await self.run_action(message, action, other_label)
        except trio.Cancelled:
            model.interrupted_messages.add(message)
            raise

    async def run_action(self, message, action, other_label):
        match action:
            case "sleep":
                await trio.sleep(0.7)
            case "crash":
                raise create_error(self.node.kind)
            case "stop":
                return otp.Reply(message, then=otp.Stop())
            case "timeout":
                return otp.Reply(message, then=otp.Timeout(0.2))
            case "hibernate":
                return otp.Reply(message, then=otp.HIBERNATE)
            case "defer":
                self.start_soon(reply_later, otp.current_caller(), message)
                return otp.NoReply()
            case "failing_helper":
                self.start_soon(crash_after_delay, self.node.kind)
            case "relay":
                await current_model.get().call(other_label, "reply", None)
            case "link":
                with contextlib.suppress(otp.NoProcess):
                    otp.link(current_model.get().nodes[other_label].address)
        return message

    @otp.handler(concurrent=True)
    async def work_concurrently(self, message, action, other_label):
        return await self.work(message, action, other_label)

    def handle_info(self, message):
        pass

    def code_change(self, old_version, fails):
        if fails:
            raise create_error(self.node.kind)


async def reply_later(caller, message):
    await trio.sleep(0.4)
    caller.reply(message)


async def crash_after_delay(kind="function"):
    await trio.sleep(0.1)
    raise create_error(kind)


async def start_slowly(task_status):
    await trio.sleep(0.5)
    task_status.started()


class Server(BaseServer):
    async def init(self):
        await simulate_start(self.node)


class NoInitServer(BaseServer):
    """It starts in hibernation."""

    def __init__(self, label=None):
        super().__init__(label)
        if current_model.get().record_start(label) in self.node.failed_starts:
            raise create_error(self.node.kind)


class TerminateMixin:
    async def terminate(self, reason):
        await sleep_if_nonzero(self.node.stop_seconds)


class TerminatingServer(TerminateMixin, Server):
    pass


class NoInitTerminatingServer(TerminateMixin, NoInitServer):
    pass


class LifespanServer(Server):
    @contextlib.asynccontextmanager
    async def lifespan(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            yield
            nursery.cancel_scope.relative_deadline = self.node.stop_seconds


async def run_function(node, task_status):
    await simulate_start(node)
    task_status.started()
    try:
        await trio.sleep_forever()
    finally:
        with otp.cleanup_scope():
            await sleep_if_nonzero(node.stop_seconds)


async def run_graceful_function(node):
    current_model.get().record_start(node.label)
    await otp.stop_requested()
    await sleep_if_nonzero(node.stop_seconds)


async def run_nested_supervisor(node, task_status):
    await simulate_start(node)
    async with otp.open_supervisor(
        node.make_child_specs(), name=f"{node.label} inner", **node.policy
    ):
        task_status.started()
        otp.spawn(trio.sleep_forever)
        await trio.sleep_forever()


TARGETS = {
    "server": Server,
    "terminating": TerminatingServer,
    "lifespan": LifespanServer,
    "no_init": NoInitServer,
    "no_init_terminating": NoInitTerminatingServer,
    "function": run_function,
    "graceful_function": run_graceful_function,
    "block": run_nested_supervisor,
}
