"""Runs a tree and a list of operations against it, and checks the invariants."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict

import trio

import trio_otp as otp
from tests.helpers.faults import LOGGING_FAULTS, FailingCallback, break_logging
from tests.helpers.shared_defaults import find_modified_defaults

from .actors import (
    SERVER_KINDS,
    BaseServer,
    InjectedError,
    TerminatingServer,
    crash_after_delay,
    current_model,
    start_slowly,
)

QUIESCENCE_SECONDS = 200  # long enough for any start, stop or backoff here to end
HOOK_FAULTS = ("raising_hook", "forwarding_hook")
MISSING_SINK = "missing_sink"
EXPECTED_CRASHES = (
    InjectedError,
    otp.HandlerTimeout,
    otp.MailboxFull,
    otp.StartFailed,
    otp.MaxRestartsExceeded,
    otp.ProcessExited,
)


class TreeModel(trio.abc.Instrument):
    def __init__(self, root, operations, faults=()):
        self.faults = faults
        self.is_in_hook = False
        self.interrupted_messages = set()
        self.root, self.operations = root, operations
        self.violations = []
        self.nodes = {}
        self.outer_scope = trio.CancelScope()
        self.tasks = set()
        self.instances = {}
        self.start_counts = Counter()
        self.supervisors = {}
        self.stop_start_times = {}
        self.manually_managed = set()
        self.message_numbers = itertools.count()
        self.handled_messages = set()
        self.last_handled = defaultdict(lambda: -1)
        self.casts = set()
        self.never_begun = set()
        self.abandoned = set()
        self.pending_call_count = 0
        self.dropped_count = 0
        for node in [
            root,
            *(operation[2] for operation in operations if operation[0] == "add_child"),
        ]:
            self.register_node(node)

    def register_node(self, node):
        self.nodes[node.label] = node
        for child in node.children:
            self.register_node(child)

    def get_address(self, label):
        return self.nodes[label].address if label in self.nodes else label

    def get_ref(self, label):
        return BaseServer.ref(self.get_address(label))

    def expect(self, condition, description):
        # Not `assert`: a supervisor treats it as a crash, and trio only logs an instrument's.
        if not condition:
            self.violations.append(f"at {trio.current_time()}: {description}")

    # Running

    async def run(self):
        current_model.set(self)
        before = set(self.tasks)
        try:
            with self.inject_faults(), otp.events.subscribe(self.on_event):
                async with trio.open_nursery() as self.clients:
                    try:
                        await self.run_tree()
                    except BaseException:
                        self.clients.cancel_scope.cancel()
                        raise
                    await trio.testing.wait_all_tasks_blocked()
                    self.expect(not self.pending_call_count, "a call outlived the tree")
                    self.clients.cancel_scope.cancel()
        finally:
            self.expect(self.tasks <= before, f"tasks outlived the block: {self.tasks - before}")
            self.expect(
                not any(otp.whereis(node.address) for node in self.nodes.values()),
                "a name outlived the block",
            )
        self.check_message_counts()
        self.expect(not find_modified_defaults(), "a shared default object was modified")

    @contextlib.contextmanager
    def inject_faults(self):
        with contextlib.ExitStack() as stack:
            for fault in self.faults:
                if fault in LOGGING_FAULTS:
                    stack.enter_context(break_logging(fault))
                elif fault in HOOK_FAULTS:
                    hook = FailingCallback() if fault == "raising_hook" else self.forward_event
                    stack.enter_context(otp.events.subscribe(hook))
            yield

    def forward_event(self, event):
        """A hook that causes an event of its own for each event."""
        self.expect(not self.is_in_hook, "a hook was re-entered")
        if not self.is_in_hook:
            self.is_in_hook = True
            otp.cast(MISSING_SINK, event)
            self.is_in_hook = False

    async def run_tree(self):
        expected_errors = (otp.StartFailed, otp.MaxRestartsExceeded)
        self.startup_done = trio.Event()
        self.clients.start_soon(self.run_operations, operations_done := trio.Event())
        with self.outer_scope, contextlib.suppress(*expected_errors):
            self.outer_scope.deadline = 1e6
            async with otp.open_supervisor(
                self.root.make_child_specs(), name="root", **self.root.policy
            ):
                self.startup_done.set()
                await operations_done.wait()
                await self.check_recovery()
        self.expect(trio.current_time() < 1e6, "the tree hung")
        self.startup_done.set()
        await operations_done.wait()

    async def run_operations(self, done):
        for operation, *args, delay in self.operations:
            if operation == "wait_for_startup":
                with trio.move_on_after(QUIESCENCE_SECONDS):
                    await self.startup_done.wait()
            elif operation in ("cast", "send_exit", "cancel", "start_task"):
                getattr(self, operation)(*args)
            else:
                self.clients.start_soon(getattr(self, operation), *args)
            if isinstance(delay, float):
                await trio.sleep(delay)
            else:
                for _ in range(delay):
                    await trio.lowlevel.checkpoint()
        done.set()
        await trio.sleep(QUIESCENCE_SECONDS)
        for label in [*self.nodes, *self.supervisors.values()]:
            self.clients.start_soon(self.send_system_message, label, "resume")

    # Operations

    def cancel(self):
        self.outer_scope.cancel()

    def send_exit(self, label, reason):
        if label != "root":
            otp.send_exit(self.get_address(label), reason)

    def cast(self, label, action, other_label, sender):
        message = (sender, next(self.message_numbers))
        with contextlib.suppress(otp.MailboxFull):
            self.get_ref(label).cast(BaseServer.work, message, action, other_label)
            self.casts.add(message)

    async def cast_wait(self, label, timeout):
        message = (None, next(self.message_numbers))
        self.never_begun.add(message)
        with trio.move_on_after(timeout), contextlib.suppress(otp.NoProcess):
            await self.get_ref(label).cast_wait(BaseServer.work, message, "reply", None)
            self.never_begun.remove(message)
            self.casts.add(message)

    async def call(
        self,
        label,
        action,
        other_label,
        limit_kind="none",
        is_concurrent=False,
        wait_for_restart=False,
    ):
        message = (None, next(self.message_numbers))
        method = BaseServer.work_concurrently if is_concurrent else BaseServer.work
        options = {
            "timeout": 0.5 if limit_kind == "timeout" else math.inf,
            "wait_for_restart": wait_for_restart,
        }
        self.pending_call_count += 1
        self.abandoned.add(message)
        try:
            with trio.move_on_after(0.25 if limit_kind == "cancel" else math.inf):
                reply = await self.get_ref(label).call(
                    method, message, action, other_label, **options
                )
                self.expect(reply == message, f"{message} got the reply {reply}")
                self.expect(message in self.handled_messages, f"{message} was never handled")
                self.abandoned.remove(message)
        except otp.ProcessExited as exited:
            self.abandoned.remove(message)
            if not exited.begun:
                self.never_begun.add(message)
        except (otp.NoProcess, otp.MailboxFull):
            self.abandoned.remove(message)
            self.never_begun.add(message)
        except (otp.CallTimeout, otp.Deadlock):
            pass
        finally:
            self.pending_call_count -= 1

    def get_supervisor_ref(self, label):
        node = self.nodes[label]
        if node.kind in ("dynamic", "keyed"):
            return otp.DynamicSupervisor.ref(label)
        return otp.Supervisor.ref(f"{label} inner" if node.kind == "block" else label)

    @contextlib.contextmanager
    def track_request(self, *expected_errors):
        self.pending_call_count += 1
        try:
            with contextlib.suppress(otp.OtpError, *expected_errors):
                yield
        finally:
            self.pending_call_count -= 1

    async def add_child(self, parent, node, reuse):
        supervisor_ref = self.get_supervisor_ref(parent)
        dynamic = isinstance(supervisor_ref, otp.DynamicSupervisorRef)
        with self.track_request():
            await (
                supervisor_ref.get_or_start if reuse and dynamic else supervisor_ref.start_child
            )(node.make_spec())

    def start_task(self, parent, temporary):
        with contextlib.suppress(otp.NoProcess):
            supervisor_ref = self.get_supervisor_ref(parent)
            (supervisor_ref.temporary if temporary else supervisor_ref).start_soon(
                *((crash_after_delay,) if temporary else (trio.sleep, 0.6))
            )

    async def start_slow_task(self, parent, timeout):
        with self.track_request(), trio.move_on_after(timeout):
            await self.get_supervisor_ref(parent).start(start_slowly)

    async def manage_child(self, parent, operation, label):
        supervisor_ref = self.get_supervisor_ref(parent)
        if operation == "terminate_child":
            self.manually_managed.add(label)
        if hasattr(supervisor_ref, operation):
            with self.track_request():
                await getattr(supervisor_ref, operation)(label)

    async def stop_process(self, label):
        with self.track_request():
            await otp.stop(self.get_address(label))

    async def send_system_message(self, label, operation):
        address = self.get_address(label)
        with self.track_request(InjectedError, RuntimeError, TypeError):
            if operation in ("suspend", "resume", "get_status", "log"):
                await getattr(otp.sys, operation)(address, timeout=math.inf)
            else:
                self.clients.start_soon(self.send_system_message, label, "suspend")
                await trio.lowlevel.checkpoint()
                cls = TerminatingServer if self.nodes[label].kind == "server" else None
                await otp.sys.change_code(address, cls, extra=operation == "failing_change")
                await otp.sys.resume(address)

    # Checks

    def record_start(self, label):
        previous = self.instances.get(label)
        self.expect(previous is None or not previous.alive, f"{label} has two live instances")
        self.instances[label] = otp.self_pid()
        self.start_counts[label] += 1
        return self.start_counts[label]

    def record_handled(self, label, message):
        self.expect(message not in self.handled_messages, f"{message} was handled twice")
        self.expect(
            self.instances[label] is otp.self_pid(), f"an old {label} is still handling messages"
        )
        self.handled_messages.add(message)
        sender, number = message
        if sender is not None:
            self.expect(number > self.last_handled[sender, label], f"{message} is out of order")
            self.last_handled[sender, label] = number

    def check_message_counts(self):
        self.expect(not self.never_begun & self.handled_messages, "a rejected request ran")
        completed_messages = self.handled_messages - self.interrupted_messages
        lost_count = len(self.casts - completed_messages)
        possibly_lost_count = len(self.abandoned - completed_messages)
        self.expect(
            lost_count <= self.dropped_count <= lost_count + possibly_lost_count,
            f"{lost_count} casts were not completed, but {self.dropped_count} were reported",
        )

    async def check_recovery(self):
        """After the last operation, every child reaches a stable status and replies."""
        await trio.sleep(2 * QUIESCENCE_SECONDS)
        for pid in list(self.supervisors):
            for child in self.get_children(pid):
                self.expect(child.status in ("running", "stopped"), f"{child} has no stable status")
                node = self.nodes.get(child.id)
                if child.status == "running" and node and node.kind in SERVER_KINDS:
                    message = (None, next(self.message_numbers))
                    await self.get_ref(child.id).call(BaseServer.work, message, "reply", None)

    def get_children(self, pid):
        return otp.Supervisor.ref(pid).which_children() if pid.alive else []

    def on_event(self, event):
        match event:
            case otp.events.MessagesDropped() if MISSING_SINK in event.path:
                pass
            case otp.events.MessagesDropped(cause=cause) if not cause.startswith("late"):
                self.dropped_count += event.count
            case otp.events.ProcessEnded(reason=reason):
                if event.crashed:
                    self.expect(isinstance(reason, EXPECTED_CRASHES), event)
                self.check_stop_order(event)
            case otp.events.CleanupFailed():
                expected_errors = (
                    InjectedError | otp.HandlerTimeout | otp.MaxRestartsExceeded | otp.StartFailed
                )
                self.expect(isinstance(event.exception, expected_errors), event)
            case otp.events.ProcessStuck():
                self.expect(False, event)

    def check_stop_order(self, ended):
        for pid, label in self.supervisors.items():
            if label in self.nodes and self.nodes[label].kind in ("dynamic", "keyed"):
                continue
            children = self.get_children(pid)
            for index, child in enumerate(children):
                if child.pid is not ended.pid or child.status != "stopping":
                    continue
                if (
                    child.id in self.nodes
                    and child.id not in self.manually_managed
                    and ended.started
                ):
                    later_children = [
                        c for c in children[index + 1 :] if c.pid and c.id in self.nodes
                    ]
                    self.expect(
                        not later_children, f"{child.id} was stopped before {later_children}"
                    )

    def check_child_counts(self, pid):
        children, counts = self.get_children(pid), otp.Supervisor.ref(pid).count_children()
        supervisor_count = sum(child.type == "supervisor" for child in children)
        expected = otp.ChildCounts(
            specs=len(children),
            active=sum(child.pid is not None for child in children),
            supervisors=supervisor_count,
            workers=len(children) - supervisor_count,
        )
        self.expect(counts == expected, f"{pid} counts {counts} for {children}")

    def task_spawned(self, task):
        self.tasks.add(task)

    def task_exited(self, task):
        self.tasks.discard(task)

    def before_io_wait(self, timeout):
        now = trio.current_time()
        for label, node in self.nodes.items():
            name = f"{label} inner" if node.kind == "block" else node.address
            pid = otp.whereis(name)
            self.expect(pid is None or pid.alive, f"{name} points at a dead process")
            if pid is not None and node.kind in ("supervisor", "dynamic", "keyed", "block"):
                self.supervisors[pid] = name
        for pid in list(self.supervisors):
            if not pid.alive:
                del self.supervisors[pid]
                continue
            self.check_child_counts(pid)
            for child in self.get_children(pid):
                if child.status == "stopping" and child.id in self.nodes:
                    shutdown = self.nodes[child.id].make_spec().shutdown
                    elapsed_seconds = now - self.stop_start_times.setdefault(child.pid, now)
                    allowed_seconds = 0 if shutdown == "brutal_kill" else shutdown
                    self.expect(
                        elapsed_seconds <= allowed_seconds + 1e-6,
                        f"{child.id} exceeded its shutdown timeout",
                    )
