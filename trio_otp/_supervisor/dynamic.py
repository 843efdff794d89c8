"""The supervisor whose children have no order. While it runs, it never waits for a child."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Final

from trio.lowlevel import enable_ki_protection

from .._process.calls import Caller
from .._process.deadlock import fail_call_in_cycle
from .._process.endpoint import Endpoint, ExitCallback
from .._process.errors import ChildError
from .._process.group import ProcessGroup
from .._process.process import Process
from .._process.reasons import is_normal_exit
from .._process.spec import ChildSpec
from .._process.transfer import transfer_messages
from .._server.actions import NoReply
from .._server.loop import DispatchTable
from .._server.ref import Ref
from .._util.signatures import get_qualified_name
from .child import Child
from .keyed import KEYED_MESSAGE, KeyEndpoint, forward_message
from .options import check_significant
from .process import BASE_TABLE, CANCEL_START, DEFERRED, SupervisorProcess
from .restarts import RESTART_TABLE


class DynamicSupervisorProcess(SupervisorProcess):
    __slots__ = ("_stopping_keys",)

    is_static = False

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        super().__init__(spec, group)
        self.dispatch_table = _TABLE
        # The keyed children that were stopping already when the shutdown began.
        self._stopping_keys: set[Child] = set()

    async def stop_all_children(self) -> None:
        if hasattr(self.spec.target, "_otp_is_keyed"):
            self._stopping_keys = {
                child for child in self.children if child.process and child.process.is_stopping
            }
        try:
            await self.stop_concurrently(list(self.children))
        finally:
            self._stopping_keys.clear()

    def update_children(self, specs: list[ChildSpec[object]]) -> None:
        # Declared children may share an id, so they are matched in order. New ones are started,
        # because there is no `restart_child` here. Those that the new list omits keep running.
        declared: defaultdict[object, deque[Child]] = defaultdict(deque)
        for child in self.children:
            if child.role == "declared":
                declared[_get_match_key(child.spec)].append(child)
        listed_children = []
        for spec in specs:
            if candidates := declared[_get_match_key(spec)]:
                self.set_child_spec(child := candidates.popleft(), spec)
            else:
                child = self.add_child(spec, "declared")
                child.start()
            listed_children.append(child)
        self.children.move_to_front(filter(self.children.__contains__, listed_children))

    # Keyed servers

    def resolve_key(self, key: Hashable) -> Endpoint:
        if (child := self.children.by_id.get(key)) is not None:
            return child._endpoint
        if not hasattr(self.spec.target, "_otp_is_keyed"):
            return super().resolve_key(key)
        return KeyEndpoint(self, key)

    def describe_unknown_handler(self, handler_name: str) -> str:
        detail = super().describe_unknown_handler(handler_name)
        if hasattr(self.spec.target, "_otp_is_keyed"):
            return f"{detail}: the address of one of its servers is otp.Keyed(name, key)"
        return detail

    def mark_started(self, value: object = None) -> None:
        super().mark_started(value)
        # In this step, so that no later message overtakes those that waited for the start.
        waiting_envelopes = []
        while envelope := self.remove_first_match(lambda queued: queued[0] == KEYED_MESSAGE):
            waiting_envelopes.append(envelope)
        for _, (key, inner_envelope), _ in waiting_envelopes:
            forward_message(self.resolve_key(key), inner_envelope)

    def handle_exit_without_restart(
        self, child: Child, process: Process, reason: object
    ) -> Callable[[], None] | None:
        # The messages that were queued when a keyed server stopped start its next instance. One
        # that dequeued nothing would stop again, so its messages are dropped.
        if (
            process.queue_length
            and child.role == "keyed"
            and (child.is_stopping or is_normal_exit(reason) or child.spec.keep_mailbox)
            and process.dequeued_count
            and (not self.is_shutting_down or child in self._stopping_keys)
        ):
            next_process = child.prepare_next_process()
            transfer_messages(process, next_process)
            if next_process.queue_length:
                child.transition("waiting")
                return functools.partial(self._start_next_instance, child)
        return super().handle_exit_without_restart(child, process, reason)

    def _start_next_instance(self, child: Child) -> None:
        child.start()
        if self.is_shutting_down:
            self._stopping_keys.discard(child)
            self.request_child_stop(child)  # It first handles the transferred messages.

    # Requests

    def validate_new_child(self, spec: ChildSpec[object]) -> None:
        check_significant(spec, "never")
        if self.is_full():
            message = f"{self.path} has reached max_children={self.flags.max_children}"
            raise ChildError(message, "max_children")

    @enable_ki_protection
    def _handle_get_or_start(self, spec: ChildSpec[object]) -> object:
        """Reply with a ref, or with `None` if the request must be repeated."""
        children = self.children
        child = (
            children.by_id.get(spec.id)
            if spec.name is None
            else children.find_by_address(spec.name)
        )
        if child is None:
            return self.start_child(spec)
        process, caller = child.process, self.get_caller()
        if process is not None and process.is_stopping:
            return self._reply_on_exit(process, caller)
        if child.status == "running":
            return Ref(child, child.spec.target)
        child.start_waiters = child.start_waiters or []
        child.start_waiters.append(caller)
        self.defer_call(caller, process)
        fail_call_in_cycle(caller)
        return DEFERRED

    @enable_ki_protection
    def _handle_terminate_child(self, child_key: object) -> NoReply | None:
        process = self.request_child_stop(self.get_child(child_key))
        if process is None:
            return None
        caller = self.get_caller()
        caller._mark_stop_request()
        return self._reply_on_exit(process, caller)

    def _reply_on_exit(self, process: Process, caller: Caller) -> NoReply:
        process.add_exit_listener(ExitCallback(lambda pid: caller.waiting and caller.reply(None)))
        self.defer_call(caller, process)
        fail_call_in_cycle(caller)
        return DEFERRED

    @enable_ki_protection
    def _handle_cancel_start(self, child: Child) -> None:
        self.request_child_stop(child)


def _get_match_key(spec: ChildSpec[object]) -> object:
    # A default id is the class or function, which a reload replaces.
    if callable(spec.id) and hasattr(spec.id, "__qualname__"):
        return get_qualified_name(spec.id)
    return spec.id


_TABLE: Final[DispatchTable] = (
    BASE_TABLE
    | RESTART_TABLE
    | {
        CANCEL_START: DynamicSupervisorProcess._handle_cancel_start,
        "get_or_start": DynamicSupervisorProcess._handle_get_or_start,
        "terminate_child": DynamicSupervisorProcess._handle_terminate_child,
    }
)
