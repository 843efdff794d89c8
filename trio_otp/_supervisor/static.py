"""The supervisor whose children have an order. It starts and stops them one at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from math import inf
from typing import Final

import trio
from trio.lowlevel import enable_ki_protection

from .._process.errors import AlreadyStarted, ChildError
from .._process.group import ProcessGroup
from .._process.process import Process
from .._process.reasons import SHUTDOWN, UNSET, Exit
from .._process.spec import ChildSpec
from .._process.states import STARTING
from .._process.transfer import leave_backoff
from .._server.actions import Continue, NoReply
from .._server.loop import CONTINUE, DispatchTable
from . import policy
from .child import Child
from .options import check_significant
from .process import BASE_TABLE, CANCEL_START, CHECKPOINT_INTERVAL, DEFERRED, SupervisorProcess
from .restarts import RESTART_TABLE, defer_until_cluster_ready, schedule_restart

# As in Elixir, a restart that is in progress at a stop request is completed. But a child's `init`
# may never return, so each remaining child gets only this long to start before it is stopped.
_LAST_START_SECONDS: Final = 0.001


class StaticSupervisorProcess(SupervisorProcess):
    __slots__ = ()

    is_static = True

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        super().__init__(spec, group)
        self.dispatch_table = _TABLE

    def update_children(self, specs: list[ChildSpec[object]]) -> None:
        # As in OTP: known ids get their new specs, new ids are added without being started, and
        # the children that the new list omits come after it.
        listed_children = []
        for spec in specs:
            if (child := self.find_by_id(spec.id)) is None:
                child = self.add_child(spec, "declared")
                child.transition("stopped")
                child.start_cause = policy.StartCause.MANUAL
            else:
                self.set_child_spec(child, spec)
            listed_children.append(child)
        self.children.move_to_front(listed_children)

    # Starting

    @enable_ki_protection
    async def start_children(self, children: list[Child]) -> None:
        for child in children:
            if child.next_process is not None:
                leave_backoff(child.next_process)
        for index, child in enumerate(children):
            if index % CHECKPOINT_INTERVAL == CHECKPOINT_INTERVAL - 1:
                await trio.lowlevel.checkpoint()
            if child.status != "waiting":
                continue  # It was stopped or started meanwhile.
            if defer_until_cluster_ready(self, child, itertools.islice(children, index, None)):
                return
            if not await self._start_and_wait(child):
                child.get_restart_state().pending_starts = children[index:]
                return

    async def _start_and_wait(self, child: Child) -> bool:
        """Return false if the start failed and will be retried."""
        is_stop_requested = self.stop_reason is not UNSET
        if self.is_shutting_down or (is_stop_requested and self.status is STARTING):
            raise Exit(self.stop_reason if is_stop_requested else SHUTDOWN)
        child.start()
        await self._wait_for_child_start(child)
        return child.status != "restarting"

    def start_one_child(self, child: Child) -> None:
        # The supervisor must handle no message while a child starts. The `Continue` makes its loop
        # run `_wait_for_child_start` before the next one. A parked loop is not woken for it.
        child.start()
        if child.status == "starting":
            self.apply_action(Continue(child), "start_child")

    def _cancel_start_wait(self, child: Child) -> None:
        action = self.loop_state.next_action
        if isinstance(action, Continue) and action.value is child:
            self.loop_state.next_action = None
            self.update_slow_path()

    def on_child_started(self, child: Child, value: object) -> None:
        self._cancel_start_wait(child)
        super().on_child_started(child, value)

    def on_child_exited(
        self, child: Child, process: Process, reason: object
    ) -> Callable[[], None] | None:
        self._cancel_start_wait(child)
        return super().on_child_exited(child, process, reason)

    @enable_ki_protection
    async def _wait_for_child_start(self, child: Child) -> None:
        if child.status == "starting" and child.process is not None:
            deadline = inf if self.stop_reason is UNSET else self.timers.now() + _LAST_START_SECONDS
            self.waiter.is_interruptible = True
            try:
                await self.waiter.wait(self, (child.process,), deadline)
            finally:
                self.waiter.is_interruptible = False
        if child.status == "starting":
            if child.process is not None and child.process.exit_reason is not UNSET:
                await self.stop_concurrently((child,))  # It has failed: wait for its exit.
            raise Exit(self.stop_reason)
        if self.startup_error is not UNSET:
            raise Exit(self.startup_error)

    def record_stop_request(self, reason: object) -> None:
        super().record_stop_request(reason)
        if self.waiter.is_interruptible:
            self.waiter.end_wait()  # The child's `init` may never return.

    # Restarting and stopping

    def restarts_without_siblings(self, child: Child) -> bool:
        return self.flags.strategy == "one_for_one" and not child.restart_state.pending_starts

    @enable_ki_protection
    async def restart_group(self, child: Child, delay: float | None) -> None:
        # No running child can depend on one that has never started.
        strategy = "one_for_one" if child.start_cause.is_first_start else self.flags.strategy
        group = policy.select_restart_group(strategy, self.children, child)
        if len(group) == 1 and (pending_starts := child.restart_state.pending_starts):
            group = [
                other for other in pending_starts if other is child or other.status == "waiting"
            ]
        await self._stop_in_reverse(group, for_restart=True)
        group = [member for member in group if member.status == "waiting"]
        for member in group:
            if not member.start_cause.is_first_start:
                member.count_restart()
        if delay is None:
            await self.start_children(group)
        else:
            schedule_restart(self, child, group, delay)

    async def stop_all_children(self) -> None:
        await self._stop_in_reverse(list(self.children), for_restart=False)

    async def _stop_in_reverse(self, children: list[Child], for_restart: bool) -> None:
        # Adjacent unordered tasks stop concurrently, because there may be thousands of them.
        for is_unordered, adjacent in itertools.groupby(reversed(children), _is_unordered_task):
            if is_unordered:
                await self.stop_concurrently(adjacent)
                continue
            for index, child in enumerate(adjacent, 1):
                is_restarted = for_restart and child.spec.restart != "temporary"
                if (process := self.request_child_stop(child, is_restarted)) is not None:
                    await self.waiter.wait(self, (process,))
                elif not index % CHECKPOINT_INTERVAL:
                    await trio.lowlevel.checkpoint()

    # Requests

    def validate_new_child(self, spec: ChildSpec[object]) -> None:
        check_significant(spec, self.flags.auto_shutdown)
        child = self.find_by_id(spec.id)
        if child is None:
            return
        if child.process is not None:
            raise AlreadyStarted(spec.id, child.process.pid)
        raise ChildError(f"{child.path} exists already, but is not running", "already_present")

    def _get_stopped_child(self, child_key: object) -> Child:
        child = self.get_child(child_key)
        if child.status == "restarting":
            raise ChildError(f"{child.path} is being restarted", "restarting")
        if child.status not in ("stopped", "waiting"):
            raise ChildError(f"{child.path} is running: terminate it first", "running")
        return child

    @enable_ki_protection
    async def _handle_restart_child(self, child_key: object) -> NoReply:
        child = self._get_stopped_child(child_key)
        child.start_waiters = [*(child.start_waiters or ()), self.get_caller()]
        await self._start_and_wait(child)
        return DEFERRED

    @enable_ki_protection
    async def _handle_terminate_child(self, child_key: object) -> None:
        child = self.get_child(child_key)
        self.get_caller()._mark_stop_request()
        await self._stop_child(child)
        if child.restart_state.restart_limit_error is not None:
            child.restart_state.restart_limit_error = None  # The stop was requested.

    @enable_ki_protection
    async def _stop_child(self, child: Child) -> None:
        pending_starts = child.restart_state.pending_starts
        await self.stop_concurrently((child,))
        # The children that waited for it start if it had a backoff. Otherwise they stay stopped,
        # as in Elixir.
        if child.spec.backoff is None:
            for other in pending_starts:
                if other.status == "waiting" and not other.start_cause.is_first_start:
                    self.mark_stopped(other)
        await self.start_children(pending_starts)

    @enable_ki_protection
    def _handle_delete_child(self, child_key: object) -> None:
        self.mark_stopped(self._get_stopped_child(child_key), remove=True)


def _is_unordered_task(child: Child) -> bool:
    return child.role == "unordered_task"


_TABLE: Final[DispatchTable] = {
    **BASE_TABLE,
    **RESTART_TABLE,
    CONTINUE: StaticSupervisorProcess._wait_for_child_start,
    CANCEL_START: StaticSupervisorProcess._stop_child,
    "terminate_child": StaticSupervisorProcess._handle_terminate_child,
    "restart_child": StaticSupervisorProcess._handle_restart_child,
    "delete_child": StaticSupervisorProcess._handle_delete_child,
}
