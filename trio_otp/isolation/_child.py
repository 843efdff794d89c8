"""The main program of an isolated child."""

from __future__ import annotations

import faulthandler
import functools
import io
import itertools
import os
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Final, NoReturn, cast

import trio

from .._process.context_managers import ProcessContextManager
from .._process.endpoint import Endpoint, Envelope, PendingCall, Pid
from .._process.errors import MaxRestartsExceeded
from .._process.events import Event, ProcessEnded, ProcessStarted
from .._process.process import Process
from .._process.reasons import IGNORE
from .._process.runtime import current_runtime
from .._process.spec import ChildSpec
from .._remote.identities import Identities
from .._remote.protocol import Call, Cast, Packed
from ..events import subscribe
from ._codec import PickleCodec
from ._connection import CHILD_NODE, PARENT_NODE, Connection, TrustingDispatcher, send_control
from ._framing import BlockingOutbox, FrameReader, receive_frame
from ._launch import GUARD_ADVICE, LaunchConfig, LazyMainModule, import_modules
from ._logs import forward_logs
from ._names import ChildNames
from ._os_process import DUMP_STACK_SIGNAL
from ._progress import PROBE_COUNT, Progress
from ._root import Inbox, create_root
from ._senders import message_number_var
from ._tree import TreePublisher, find_process

_PID_RANGE: Final = 1_000_000


def run_child(message_descriptor: int, side_descriptor: int, progress_descriptor: int) -> None:
    # A service manager signals every process of the service, and the parent stops them in order.
    # Unlike `SIG_IGN`, a handler is not inherited by the programs that this one runs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A kill would discard a buffer.
    progress = Progress(progress_descriptor)
    os.close(progress_descriptor)
    with (
        socket.socket(fileno=message_descriptor) as messages,
        socket.socket(fileno=side_descriptor) as side_channel,
    ):
        for connection in (messages, side_channel):
            connection.set_inheritable(False)
        try:
            _run_spec(messages, side_channel, progress)
        finally:
            faulthandler.unregister(DUMP_STACK_SIGNAL)
            faulthandler.disable()


def _run_spec(messages: socket.socket, side_channel: socket.socket, progress: Progress) -> None:
    # Resolving the symbols of a C stack can take long enough to delay the crash report.
    options = {"c_stack": False} if sys.version_info >= (3, 14) else {}
    faulthandler.enable(side_channel.fileno(), all_threads=False, **options)
    # `chain` makes it fatal. Otherwise a C call that the signal interrupts would return early.
    signal.signal(DUMP_STACK_SIGNAL, signal.SIG_DFL)
    faulthandler.register(DUMP_STACK_SIGNAL, side_channel.fileno(), all_threads=False, chain=True)
    config: LaunchConfig = pickle.loads(receive_frame(messages))
    outbox = BlockingOutbox(messages)

    def fail_start(error: BaseException) -> NoReturn:
        send_control(outbox, "on_exited", PickleCodec().pack_or_repr(error), True)
        os._exit(1)

    message = f"the main module started an isolated child while it was imported: {GUARD_ADVICE}"
    main = LazyMainModule(config.main_module, lambda: fail_start(RuntimeError(message)))
    sys.argv[:] = config.argv
    try:
        import_modules(config.module_names, main)
    except BaseException as error:
        fail_start(error)
    forward_logs(outbox, config.log_levels)

    async def serve() -> None:
        try:
            host = _Host(config, outbox, side_channel, progress)
        except Exception as error:
            fail_start(error)
        await host.run(messages)

    trio.run(serve)


class _ChildDispatcher(TrustingDispatcher):
    def _deliver(self, message: Call | Cast, target: Endpoint, envelope: Envelope) -> None:
        if type(target) is Inbox and message.headers is None and target.root.fast_path_limit:
            target.deliver(envelope)  # The root records no sender, so it needs no annotation.
        else:
            super()._deliver(message, target, envelope)

    def _reject_request(
        self, target: Endpoint, caller: PendingCall | None, error: Exception
    ) -> None:
        super()._reject_request(target, caller, error)
        if isinstance(target, Inbox):
            target.reject_message()


class _Host(ProcessContextManager[None]):
    """The block that owns the root. It reports to the proxy, and obeys its control messages."""

    def __init__(
        self,
        config: LaunchConfig,
        outbox: BlockingOutbox,
        side_channel: socket.socket,
        progress: Progress,
    ) -> None:
        runtime = current_runtime()
        identities = Identities(runtime, CHILD_NODE, config.incarnation)
        connection = self._connection = Connection(
            identities, PARENT_NODE, config.parent_incarnation, outbox, _ChildDispatcher, self
        )
        self._config = config
        self._codec = connection.codec
        self._send_control = connection.send_control
        unpacked = self._codec.unpack(config.packed_spec)
        spec, parent_pid = cast("tuple[ChildSpec[object], Pid | None]", unpacked)
        super().__init__(spec)
        self._parent_pid = parent_pid
        self._inbox = Inbox(spec, progress, outbox, self._codec)
        self._exit_event: ProcessEnded | None = None
        self._stop_reasons: list[object] = []
        self._root_exited = trio.Event()
        self._progress = progress
        self._answers_probes = True
        runtime.names = ChildNames(connection, side_channel, spec.name)

    async def run(self, messages: socket.socket) -> None:
        with subscribe(self._forward_event):
            async with trio.open_nursery() as nursery:
                self._nursery = nursery
                async with self:
                    nursery.start_soon(self._read_messages, messages)
                    await self._root_exited.wait()
                nursery.cancel_scope.cancel()

    async def _start_root(self) -> None:
        config, group, inbox = self._config, self.group, self._inbox
        group.path_prefix = config.path_prefix
        # The root has the proxy's number, and the inbox has the next one. Other processes get
        # numbers that are distinct from the parent's in a snapshot.
        reserved = (config.root_key, config.root_key + 1)
        others = itertools.count(config.root_key % _PID_RANGE * _PID_RANGE + 1)
        numbers = group.runtime.pid_numbers = itertools.chain(
            reserved, itertools.filterfalse(reserved.__contains__, others)
        )
        root = self.root = inbox.root = create_root(self._spec, group, inbox)
        root.owner, root.parent, self._root_pid = self, self._parent_pid, root.pid
        self._connection.identities.export_pid(root.pid)
        self._connection.export_endpoint(inbox, next(numbers))
        self._connection.start_sweeping()
        self._tree = TreePublisher(self._connection, root)
        group.start_unsupervised(root)

    async def _read_messages(self, messages: socket.socket) -> None:
        reader, dispatcher = FrameReader(messages), self._connection.dispatcher
        while True:
            await trio.lowlevel.wait_readable(messages)
            try:
                batch = reader.read_messages()
            except BlockingIOError:
                continue
            except EOFError:
                os.killpg(0, signal.SIGKILL)  # The parent has died.
            await dispatcher.dispatch_batch(batch)
            del batch

    def _forward_event(self, event: Event) -> None:
        self._tree.schedule()
        if event.pid is self._root_pid and isinstance(event, ProcessStarted | ProcessEnded):
            if isinstance(event, ProcessEnded):  # The proxy publishes it with its own exit.
                self._exit_event = event
                self._inbox.close()
                if event.crashed:
                    self._send_control("on_crashed", message_number_var.get())
        else:
            self._send_control("on_event", self._codec.pack_lenient(event))

    def _interrupt(self, error: BaseException) -> None:
        """A `SystemExit` or the like ends only this interpreter, and is the root's crash."""
        if (root := self.root) is not None:
            root.set_exit_reason(_make_interrupt_error(error), override=True)
            if root.spec.type == "supervisor":
                root.kill()

    # `ProcessOwner`

    def on_started(self, process: Process, value: object) -> None:
        self._tree.publish()
        self._send_control("on_started", self._codec.pack_or_repr(value))

    def on_supervisor_shutdown(self, error: MaxRestartsExceeded | None) -> None:
        self._send_control("on_supervisor_shutdown", self._codec.pack_or_repr(error))

    def on_code_changed(self, cls: type) -> None:
        self._send_control("on_code_changed", self._codec.pack_or_repr(cls))

    def transfers_mailbox(self) -> bool:
        return self._config.transfers_mailbox

    def on_idle(self, process: Process) -> None:
        self._send_control("on_idle")

    def on_exited(self, process: Process, reason: object) -> None:
        self.root, event, pack = None, self._exit_event, self._codec.pack_or_repr
        self._inbox.remove_unbegun_messages()
        assert event is not None
        stop_index = next((i for i, r in enumerate(self._stop_reasons) if r is reason), None)
        is_ignored = process.start_state is not None and process.start_state.result is IGNORE
        others = [other for other in self.group.unsupervised if isinstance(other, Process)]
        self._send_control(
            "on_exited",
            pack(reason),
            process.crashed,
            event.details,
            pack(event.interrupted),
            stop_index,
            is_ignored,
            max((other.shutdown_timeout for other in others), default=0),
        )
        self._root_exited.set()

    # Control messages

    def inspect_process(
        self, number: int, function: Callable[[Process], Awaitable[object]], caller: PendingCall
    ) -> None:
        async def reply() -> None:
            try:
                process = find_process(number)
                caller.reply(None if process is None else await function(process))
            except Exception as error:
                caller._fail(error)

        self._nursery.start_soon(reply)

    def stop_root(self, operation: str, packed_reason: Packed) -> None:
        self._stop_reasons.append(reason := self._codec.unpack_or_error(packed_reason))
        if self.root is not None:
            getattr(self.root, operation)(reason)

    def start_shutdown_timer(self, timeout: float) -> None:
        if self.root is not None:
            self.root.start_shutdown_timer(timeout)

    def answer_probe(self) -> None:
        """Keep the parent waiting for this loop's own timers. A kill is the last of them."""
        if self._answers_probes:
            self._progress.numbers[PROBE_COUNT] += 1
            self._answers_probes = self.root is not None and not self.root.is_killed

    def set_tracing(self, is_enabled: bool) -> None:
        # Imported here, because OpenTelemetry is an extra.
        from ..otel._instrument import set_tracer
        from ..otel._isolated import ChildTracer

        report = functools.partial(self._send_control, "on_handler_finished")
        set_tracer(ChildTracer(report) if is_enabled else None)


def _make_interrupt_error(error: BaseException) -> RuntimeError:
    wrapper = RuntimeError(f"the isolated child raised {error!r}")
    wrapper.__cause__ = error
    return wrapper
