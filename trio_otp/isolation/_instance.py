"""The parent's end of the connection to one instance of an isolated child."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from math import inf
from typing import Any

from .._process import propagation
from .._process.addresses import resolve_address
from .._process.calls import request
from .._process.endpoint import (
    Endpoint,
    PendingCall,
    Pid,
)
from .._process.events import MessagesDropped, ShutdownTimedOut, SlowStart
from .._process.process import Process
from .._process.propagation import SpanOutcome
from .._process.reasons import IGNORE, KILLED, UNSET
from .._remote.dispatcher import Dispatcher
from .._remote.endpoints import RemoteEndpoint
from .._remote.identities import Identities
from .._remote.peer import Peer
from .._remote.protocol import Packed
from .._snapshot import ProcessInfo
from .._util.formatting import format_id
from ._connection import CHILD_NODE, CONTROL_KEY, PARENT_NODE, Connection, TrustingDispatcher
from ._framing import make_frame
from ._launch import LaunchConfig, describe_main_module
from ._logs import get_log_levels, handle_record
from ._names import ParentNames
from ._os_process import OSProcess
from ._senders import TrackedMessages


class _ParentDispatcher(TrustingDispatcher):
    """Withholds the consequences of the root's exit, which belong in the proxy's last step."""

    proxy: Process
    is_root_exiting = False

    def __init__(
        self, peer: Peer, identities: Identities, report_error: Callable[[str], None]
    ) -> None:
        super().__init__(peer, identities, report_error)
        self._held_replies: list[tuple[PendingCall, Packed]] = []

    def _reply(self, caller: PendingCall, packed_value: Packed) -> None:
        if self.is_root_exiting and caller._holder is self.proxy:
            self._held_replies.append((caller, packed_value))
        elif type(packed_value) is bytes:
            Dispatcher._reply(self, caller, packed_value)
        else:
            caller.reply(packed_value)  # Only a pickle needs unpacking.

    def _fail(self, caller: PendingCall, packed_error: Packed) -> None:
        if not (self.is_root_exiting and caller._holder is self.proxy):
            super()._fail(caller, packed_error)

    def release_replies(self) -> None:
        while self._held_replies:
            caller, packed_value = self._held_replies.pop()
            caller.reply(self.peer.codec.unpack_or_error(packed_value))


class Instance:
    """The state of a proxy that has been started. Its methods are the child's control messages."""

    def __init__(
        self,
        proxy: Process,
        dequeue_begun_messages: Callable[[], None],
        on_root_exiting: Callable[[], None],
        on_root_exited: Callable[[object, bool, float], None],
    ) -> None:
        self._proxy = proxy
        self._dequeue_begun_messages = dequeue_begun_messages
        self._on_root_exiting = on_root_exiting
        self._on_root_exited = on_root_exited
        self._root_key = root_key = proxy.pid._number
        self._incarnation = incarnation = os.urandom(8).hex()
        self.os_process = OSProcess(dequeue_begun_messages)
        identities = Identities(
            proxy.runtime, PARENT_NODE, os.urandom(8).hex(), self._resolve_packed_address
        )
        identities.add_alias(proxy.pid, CHILD_NODE, incarnation)
        connection = self.connection = Connection(
            identities, CHILD_NODE, incarnation, self.os_process.outbox, _ParentDispatcher, self
        )
        assert isinstance(connection.dispatcher, _ParentDispatcher)
        self.dispatcher = connection.dispatcher
        self.dispatcher.proxy = proxy
        self.root = RemoteEndpoint(identities, CHILD_NODE, incarnation, root_key, proxy.path)
        self.inbox = RemoteEndpoint(identities, CHILD_NODE, incarnation, root_key + 1, proxy.path)
        self.names = ParentNames(connection)
        self.module_names: dict[str, None] = {}  # Those that the spec refers to.
        self.stop_reasons: list[object] = []
        self.crash_details: tuple[str, ...] | None = None
        self.has_reported_timeout = self.has_reported_slow_start = False
        self._packed_entries: Packed = None  # They are unpacked only for a snapshot.
        self._entries_time = 0.0
        # The exit reason if the shutdown time expires, and whether it is a crash.
        self.reason_if_killed: tuple[object, bool] = KILLED, False
        self.tracked_messages = TrackedMessages()
        self.crash_message_number: int | None = None
        self._unpack: Callable[[Packed], Any] = connection.codec.unpack_or_error

    def _resolve_packed_address(self, packed_address: bytes) -> Endpoint | None:
        address = self._unpack(packed_address)
        return None if isinstance(address, Exception) else resolve_address(address)

    def make_first_frame(self) -> bytes:
        proxy = self._proxy
        name = proxy.spec.name if isinstance(proxy.spec.name, str) else None
        spec = proxy.spec._replace(
            id=format_id(proxy.spec.id), name=name, process_class=None, start_timeout=inf
        )
        packed_spec = self.connection.codec.dump((spec, proxy.parent), self.module_names)
        config = LaunchConfig(
            sys.argv,
            describe_main_module(),
            list(self.module_names),
            packed_spec,
            self._root_key,
            proxy.group.path_prefix,
            self._incarnation,
            self.connection.identities.incarnation,
            get_log_levels(),
            proxy.owner.transfers_mailbox(),
        )
        return make_frame(pickle.dumps(config))

    def stop_root(self, operation: str, reason: object) -> None:
        """Call the root's method `operation` with `reason`."""
        self.stop_reasons.append(reason)
        self.connection.send_control(
            "stop_root", operation, self.connection.codec.pack_or_repr(reason)
        )

    def send_probe(self) -> None:
        self.connection.send_control("answer_probe")

    def get_descendants(self) -> list[ProcessInfo]:
        age = self._proxy.timers.now() - self._entries_time
        entries: list[ProcessInfo] = self._unpack(self._packed_entries) or []
        return [
            info if info.uptime is None else info._replace(uptime=info.uptime + age)
            for info in entries
        ]

    async def call_control(self, method_name: str, *args: object, timeout: float) -> object:
        identities, path = self.connection.identities, self._proxy.path
        endpoint = RemoteEndpoint(identities, CHILD_NODE, self._incarnation, CONTROL_KEY, path)
        return await request(Pid(endpoint, CONTROL_KEY), method_name, args, timeout)

    # Control messages

    def on_tree(self, packed_entries: Packed) -> None:
        self._packed_entries, self._entries_time = packed_entries, self._proxy.timers.now()

    def on_started(self, packed_value: Packed) -> None:
        self._proxy.mark_started(self._unpack(packed_value))

    def on_stopping(self, timeout: float, packed_reason: Packed, is_crash: bool) -> None:
        if (reason := self._unpack(packed_reason)) is not UNSET:
            self.reason_if_killed = reason, is_crash
        self._proxy.start_shutdown_timer(timeout)

    def on_exiting(self) -> None:
        self.dispatcher.is_root_exiting = True
        self._on_root_exiting()

    def on_exited(
        self,
        packed_reason: Packed,
        crashed: bool,
        details: tuple[str, ...] = (),
        packed_masked_error: Packed = None,
        stop_index: int | None = None,
        is_ignored: bool = False,
        cleanup_timeout: float = 0,
    ) -> None:
        proxy = self._proxy
        self.crash_details = details
        if (masked_error := self._unpack(packed_masked_error)) is not None:
            proxy.get_stop_state().masked_error = masked_error
        if is_ignored:
            proxy.get_start_state().result = IGNORE
        # `otp.stop` recognizes the reason that it has requested by identity.
        reasons = self.stop_reasons
        reason = self._unpack(packed_reason) if stop_index is None else reasons[stop_index]
        self._on_root_exited(reason, crashed, cleanup_timeout)

    def on_supervisor_shutdown(self, packed_error: Packed) -> None:
        self._proxy.owner.on_supervisor_shutdown(self._unpack(packed_error))

    def on_code_changed(self, packed_class: Packed) -> None:
        if isinstance(cls := self._unpack(packed_class), type):
            self._proxy.owner.on_code_changed(cls)

    def on_idle(self) -> None:
        proxy = self._proxy
        self._dequeue_begun_messages()
        if not proxy.queue_length and not proxy.is_stopping:
            proxy.owner.on_idle(proxy)

    def on_event(self, packed_event: Packed) -> None:
        event, reporter = self._unpack(packed_event), self._proxy.runtime.reporter
        if isinstance(event, Exception):
            reporter.log_callback_error(f"copying an event of {self._proxy.path}", event)
        elif isinstance(event, MessagesDropped):  # Its `total` must be this runtime's.
            reporter.report_dropped(
                event.pid,
                event.path,
                event.cause,
                event.count,
                event.detail,
                message_types=event.message_types,
                exit_reason=event.exit_reason,
            )
        else:
            if event.pid is self._proxy.pid:
                self.has_reported_timeout |= isinstance(event, ShutdownTimedOut)
                self.has_reported_slow_start |= isinstance(event, SlowStart)
            reporter.publish(event)

    def on_log_record(self, packed_fields: Packed, message_number: int) -> None:
        try:
            fields: Any = self.connection.codec.unpack(packed_fields)
            self.tracked_messages.run_in_context(message_number, handle_record, fields)
        except Exception as error:
            reporter = self._proxy.runtime.reporter
            reporter.log_callback_error(f"logging a record of {self._proxy.path}", error)

    def on_handler_finished(
        self, number: int, outcome: SpanOutcome | None, duration: float, attributes: dict[str, str]
    ) -> None:
        if (tracer := propagation.tracer) is not None:
            tracer.record_duration(duration, attributes)
        self.tracked_messages.end_span(number, outcome)

    def on_message_finished(self, number: int) -> None:
        self.tracked_messages.remove(number)

    def on_crashed(self, message_number: int) -> None:
        self.crash_message_number = message_number

    def on_name_query(self, packed_name: Packed) -> None:
        self.os_process.answer_query(self.names.answer_query(packed_name))

    def on_name_registered(self, name: str, packed_pid: Packed) -> None:
        self.names.register(name, packed_pid)

    def on_name_released(self, name: str) -> None:
        self.names.release(name)
