"""The incoming half of a connection: everything that a peer's message can do in this runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Final, TypeAlias

import trio

from .._process.calls import Caller
from .._process.endpoint import STOP, Endpoint, Envelope, PendingCall, Pid, is_priority
from .._process.errors import ProcessExited
from .._process.null_endpoint import NullEndpoint
from .._process.process import Process
from .._process.propagation import annotate_kind
from .._process.reasons import NOCONNECTION, NOPROC
from .._process.spec import Behaviour
from .._server.state import get_fields
from .._util.formatting import safe_repr
from .._util.timer_queue import TimerCallback
from . import protocol
from .callers import CALLER_CLASSES, RemoteCaller, StopCaller
from .endpoints import RemotePid
from .identities import Identities
from .links import Link
from .peer import Peer
from .permissions import SYSTEM_KINDS, WHEREIS, validate_request
from .protocol import FlowControl, Message, Packed, ProtocolError, Target

_MAX_MESSAGES_PER_STEP: Final = 256
_MIN_SPLIT_BATCH_SIZE: Final = 64  # Fewer messages take less time than a round trip.
_POLL_SECONDS: Final = 0.01  # for a full mailbox or an unregistered name
_MAX_POSTPONED_MESSAGES: Final = 10_000  # for one name, before its senders are blocked
# The target, the kind, the number of arguments, and whether it is a call.
RequestShape: TypeAlias = tuple[Endpoint, str, int, bool]


class _RemoteMonitor:
    def __init__(self, peer: Peer, id: int, target: Endpoint, table: dict[int, _RemoteMonitor]):
        self.target = target
        self._peer = peer
        self._id = id
        self._table = table

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        peer = self._peer
        self._table.pop(self._id, None)
        exported = None if pid is None else peer.pids.export_pid(pid)
        peer.send(protocol.MonitorDown(self._id, exported, peer.codec.pack_or_repr(reason)))


class Dispatcher:
    """`report_error` receives a description of each message that is refused or cannot be sent."""

    def __init__(
        self, peer: Peer, identities: Identities, report_error: Callable[[str], None]
    ) -> None:
        self.peer = peer
        self.callers: dict[int, RemoteCaller] = {}  # the peer's calls that have no reply yet
        self.report_error = report_error
        self._identities = identities
        self._runtime = identities.runtime
        self._monitors: dict[int, _RemoteMonitor] = {}
        self._full_mailboxes: dict[Target, Endpoint] = {}
        # Messages for names that the application, which is starting, has not registered yet.
        self._postponed: dict[str, list[Message]] = {}
        self._poll_timer: TimerCallback | None = None
        # No server changes its class during `_dispatch`, so a run of similar requests is validated
        # once. That saves a quarter of a cast's cost on this side.
        self._last_valid_request: RequestShape | None = None

    async def dispatch_batch(self, messages: list[Message]) -> None:
        if len(messages) == 1 and not (self._postponed or self._runtime.is_application_starting):
            self._dispatch(messages)
            return
        # Splitting a batch of calls in two lets both runtimes work at the same time.
        step = _MIN_SPLIT_BATCH_SIZE
        if len(messages) >= step:
            step = min((len(messages) + 1) // 2, _MAX_MESSAGES_PER_STEP)
        for start in range(0, len(messages), step):
            if start:
                await trio.lowlevel.checkpoint()
            chunk = messages[start : start + step]
            if self._postponed or self._runtime.is_application_starting:
                self._release_postponed()
                chunk = [message for message in chunk if not self._postpone(message)]
            self._dispatch(chunk)

    def _dispatch(self, messages: list[Message]) -> None:
        for message in messages:
            try:
                _HANDLERS[type(message)](self, message)
            except ProtocolError as error:
                self.report_error(f"refused a message from {self.peer.name}: {error}")
        self._last_valid_request = None

    def close(self, in_flight_count: int = 0, reason: object = NOCONNECTION) -> None:
        """End everything that depends on the peer, in both directions, in one step.

        The oldest `in_flight_count` batches of the outbox are in an interrupted write. They may
        have been delivered, so they are not reported dropped, and their calls count as begun.
        """
        self._release_postponed(force=True)
        if self._poll_timer is not None:
            self._runtime.timers.cancel(self._poll_timer)
        for caller in list(self.callers.values()):
            caller._abort(None)
        for monitor in list(self._monitors.values()):
            monitor.target.remove_exit_listener(monitor)
        for table in (self.callers, self._monitors, self._full_mailboxes):
            table.clear()
        self.peer.close(in_flight_count, reason)

    # Flow control, and names that are not registered yet

    def _is_awaiting_registration(self, name: str) -> bool:
        return self._runtime.is_application_starting and name not in self._runtime.names

    def _postpone(self, message: Message) -> bool:
        name = getattr(message, "target", None)
        if type(name) is tuple and len(name) > 1:
            with contextlib.suppress(ProtocolError):
                name, _ = protocol.decode_keyed_target(name)
        if type(message) is FlowControl or type(name) is not str:
            return False
        if not self._is_awaiting_registration(name):
            return False
        messages = self._postponed.setdefault(name, [])
        messages.append(message)
        if len(messages) == _MAX_POSTPONED_MESSAGES:
            self.peer.send(FlowControl(name, False))
        self._schedule_poll()
        return True

    def _release_postponed(self, *, force: bool = False) -> None:
        for name in list(self._postponed):
            if force or not self._is_awaiting_registration(name):
                messages = self._postponed.pop(name)
                if len(messages) >= _MAX_POSTPONED_MESSAGES:
                    self.peer.send(FlowControl(name, True))
                self._dispatch(messages)

    def _schedule_poll(self) -> None:
        if self._poll_timer is None:
            self._poll_timer = TimerCallback(self._poll)
            timers = self._runtime.timers
            timers.schedule(self._poll_timer, timers.now() + _POLL_SECONDS)

    def _poll(self) -> None:
        self._poll_timer = None
        self._release_postponed()
        for key, endpoint in list(self._full_mailboxes.items()):
            if endpoint.has_capacity():
                del self._full_mailboxes[key]
                self.peer.send(FlowControl(key, True))
        if self._postponed or self._full_mailboxes:
            self._schedule_poll()

    def _handle_flow_control(self, message: FlowControl) -> None:
        if message.has_capacity:
            self.peer.full_targets.discard(message.target)
            self.peer.flush_blocked_sends()
        else:
            self.peer.full_targets.add(message.target)

    # Requests

    def _validate(self, request: RequestShape, message: protocol.Call | protocol.Cast) -> None:
        validate_request(request[0], message)
        if message.kind not in SYSTEM_KINDS:  # Their arguments' types are checked too.
            self._last_valid_request = request

    def _deliver(
        self, message: protocol.Call | protocol.Cast, target: Endpoint, envelope: Envelope
    ) -> None:
        if not isinstance(target, Process) or not target.fast_path_limit:
            # Otherwise the target could record this task as the sender.
            envelope = (annotate_kind(envelope[0], None, message.headers), *envelope[1:])
        if not isinstance(target, Process):
            try:
                target.deliver(envelope)
            except Exception as error:  # A proxied pid's own transport has refused the message.
                self._reject_request(target, envelope[2], error)
        elif target.has_capacity() or is_priority(envelope[0]):
            target.deliver(envelope)
        else:
            # Dropping it would leave a gap, and waiting would delay other processes' messages.
            target.force_enqueue(envelope)
            if (key := message.target) not in self._full_mailboxes:
                self._full_mailboxes[key] = target
                self.peer.send(FlowControl(key, False))
                self._schedule_poll()

    def _reject_request(
        self, target: Endpoint, caller: PendingCall | None, error: Exception
    ) -> None:
        if caller is None:
            reporter = self._runtime.reporter
            reporter.report_dropped(target.whereis(), target.path, "unhandled", 1, str(error))
        else:
            caller._fail(error)

    def _handle_cast(self, message: protocol.Cast) -> None:
        target, kind = self._identities.resolve_target(message.target), message.kind
        try:
            if (request := (target, kind, len(message.args), False)) != self._last_valid_request:
                self._validate(request, message)
            args = self.peer.codec.unpack_all(message.args)
        except ProtocolError as error:
            self._reject_request(target, None, error)
            raise
        if kind == STOP:
            target.request_stop(args[0])
        else:
            self._deliver(message, target, (kind, args, None))

    def _handle_call(self, message: protocol.Call) -> None:
        identities, kind = self._identities, message.kind
        target = identities.resolve_target(message.target)
        sender = message.sender and identities.get_remote_pid(self.peer, *message.sender)
        caller = CALLER_CLASSES.get(kind, RemoteCaller)(sender, target, message.wait_for_restart)
        caller._owner = self
        caller._call_id = message.id
        self.callers[message.id] = caller
        try:
            if (request := (target, kind, len(message.args), True)) != self._last_valid_request:
                self._validate(request, message)
            args = self.peer.codec.unpack_all(message.args)
        except ProtocolError as error:
            self._reject_request(target, caller, TypeError(f"node {identities.node_name}: {error}"))
            raise
        if kind == WHEREIS:
            caller.reply(target.whereis())
        elif type(caller) is StopCaller:
            caller.reason = args[0]
            target.request_stop(args[0], caller)
        else:
            self._deliver(message, target, (kind, args, caller))

    def _handle_cancel(self, message: protocol.CancelCall) -> None:
        if caller := self.callers.pop(message.id, None):
            caller._abort(None)

    # Replies

    def _pop_caller(self, call_id: int) -> PendingCall:
        peer = self.peer
        if peer.blocked_sends and peer.calls.get(call_id) in peer.blocked_sends:
            return Caller(None, None)  # That call has not been sent.
        return peer.calls.pop(call_id, None) or Caller(None, None)

    def _reply(self, caller: PendingCall, packed_value: Packed) -> None:
        try:
            value = self.peer.codec.unpack(packed_value)
        except ProtocolError as error:
            caller._fail(TypeError(f"cannot deserialize the reply from {self.peer.name}: {error}"))
            raise
        caller.reply(value)

    def _fail(self, caller: PendingCall, packed_error: Packed) -> None:
        error = self.peer.codec.unpack_or_error(packed_error)
        if not isinstance(error, Exception):
            error = TypeError(f"node {self.peer.name} failed the call with {safe_repr(error)}")
        elif isinstance(error, ProcessExited):
            reason = getattr(error, "reason", None)
            error.__cause__ = reason if isinstance(reason, BaseException) else None
        caller._fail(error)

    def _handle_reply(self, message: protocol.CallReply) -> None:
        self._reply(self._pop_caller(message.id), message.value)

    def _handle_call_error(self, message: protocol.CallError) -> None:
        self._fail(self._pop_caller(message.id), message.error)

    def _handle_forwarded_reply(self, message: protocol.ForwardedReply) -> None:
        caller = self._identities.forwarded_callers.pop(message.caller_id, None)
        complete = self._fail if message.is_error else self._reply
        complete(caller or Caller(None, None), message.value)

    def pack_state(self, state: object) -> Packed:
        """Pack the result of `$get_state` or `$get_status`."""
        if isinstance(state, Behaviour):
            state = SimpleNamespace(**get_fields(state))
        return self.peer.codec.pack_lenient(state)

    # Monitors, links and signals

    def _resolve_running(self, key: Target) -> Endpoint:
        """Like `resolve_target`, but a process that is waiting to be started does not count."""
        target = self._identities.resolve_target(key)
        return target if target.whereis() is not None else NullEndpoint("", key)

    def _get_remote_pid(self, key: Target, remote_path: str = "") -> Pid:
        return self._identities.get_remote_pid(self.peer, key, remote_path)

    def _record_exit(self, pid: Pid, reason: object) -> None:
        # Until every link has had its exit signal, `unlink` must still reach the peer.
        if isinstance(pid, RemotePid) and pid._number > 0 and not self.peer.links.is_linked(pid):
            pid._endpoint = NullEndpoint("", pid.path, reason)

    def _handle_add_monitor(self, message: protocol.AddMonitor) -> None:
        target = self._resolve_running(message.target)
        monitor = _RemoteMonitor(self.peer, message.id, target, self._monitors)
        self._monitors[message.id] = monitor
        target.add_exit_listener(monitor)

    def _handle_remove_monitor(self, message: protocol.RemoveMonitor) -> None:
        if monitor := self._monitors.pop(message.id, None):
            monitor.target.remove_exit_listener(monitor)

    def _handle_monitor_down(self, message: protocol.MonitorDown) -> None:
        if (monitor := self.peer.monitors.pop(message.id, None)) is None:
            return
        del self.peer.monitor_ids[monitor]
        listener, key = monitor
        reason = self.peer.codec.unpack_or_error(message.reason)
        pid = message.pid and self._get_remote_pid(*message.pid)
        self._record_exit(pid or self._get_remote_pid(key), reason)
        listener._on_exit(pid, reason)

    def _handle_add_link(self, message: protocol.AddLink) -> None:
        peer, remote_pid = self.peer, self._get_remote_pid(*message.sender)
        target, remote_key = self._resolve_running(message.target), message.sender[0]
        if (local_pid := target.whereis()) is None:
            peer.send(protocol.LinkExit(message.target, remote_key, peer.codec.pack(NOPROC)))
            return
        peer.links.add(local_pid, Link(remote_pid, remote_key, remote_key))
        target.link(remote_pid)
        exported = self._identities.export_pid(local_pid)
        if message.target != exported[0]:
            peer.send(protocol.LinkResolved(remote_key, message.target, exported))

    def _handle_link_resolved(self, message: protocol.LinkResolved) -> None:
        local_pid = self._identities.find_exported_pid(message.number)
        placeholder_pid = self._get_remote_pid(message.name)
        if local_pid is not None and self.peer.links.remove(local_pid, placeholder_pid):
            remote_pid = self._get_remote_pid(*message.pid)
            local_pid._endpoint.unlink(placeholder_pid)
            local_pid._endpoint.link(remote_pid)
            self.peer.links.add(local_pid, Link(remote_pid, message.pid[0], message.name))

    def _handle_remove_link(self, message: protocol.RemoveLink) -> None:
        remote_pid = self._get_remote_pid(*message.sender)
        target = self._resolve_running(message.target)
        if (local_pid := target.whereis()) and self.peer.links.remove(local_pid, remote_pid):
            target.unlink(remote_pid)

    def _handle_link_exit(self, message: protocol.LinkExit) -> None:
        remote_pid = self._get_remote_pid(message.exited)
        if not isinstance(remote_pid, RemotePid):
            return  # An alias exits when the connection is closed, which signals its links.
        target = self._resolve_running(message.target)
        if (local_pid := target.whereis()) and self.peer.links.remove(local_pid, remote_pid):
            reason = self.peer.codec.unpack_or_error(message.reason)
            self._record_exit(remote_pid, reason)
            target.on_link_exit(remote_pid, reason)

    def _handle_exit_signal(self, message: protocol.ExitSignal) -> None:
        sender = message.sender and self._get_remote_pid(*message.sender)
        reason = self.peer.codec.unpack_or_error(message.reason)
        self._resolve_running(message.target).send_exit_signal(sender, reason)


_HANDLERS: Final[dict[type, Callable[[Dispatcher, Any], None]]] = {
    protocol.Cast: Dispatcher._handle_cast,
    protocol.Call: Dispatcher._handle_call,
    protocol.CallReply: Dispatcher._handle_reply,
    protocol.CallError: Dispatcher._handle_call_error,
    protocol.CancelCall: Dispatcher._handle_cancel,
    protocol.ForwardedReply: Dispatcher._handle_forwarded_reply,
    protocol.AddMonitor: Dispatcher._handle_add_monitor,
    protocol.RemoveMonitor: Dispatcher._handle_remove_monitor,
    protocol.MonitorDown: Dispatcher._handle_monitor_down,
    protocol.AddLink: Dispatcher._handle_add_link,
    protocol.LinkResolved: Dispatcher._handle_link_resolved,
    protocol.RemoveLink: Dispatcher._handle_remove_link,
    protocol.LinkExit: Dispatcher._handle_link_exit,
    protocol.ExitSignal: Dispatcher._handle_exit_signal,
    protocol.FlowControl: Dispatcher._handle_flow_control,
}
