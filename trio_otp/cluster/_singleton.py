"""A child that runs on one node of the cluster, while the other nodes stand by."""

from __future__ import annotations

import contextlib
from math import inf
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from .._process.addresses import Global
from .._process.context_managers import RootProcessManager
from .._process.endpoint import Pid
from .._process.errors import AlreadyStarted, ProcessExited, StartFailed
from .._process.function_process import create_process
from .._process.process import process_var, require_process
from .._process.reasons import IGNORE, NOCONNECTION, NOPROC, NORMAL, SHUTDOWN
from .._process.runtime import current_runtime
from .._process.spec import ChildSpec, build_spec, child
from .._process.states import EXITED, STARTING
from .._supervisor.options import ChildLike
from ._keys import encode_key
from ._node import Node, NodeLeaving, find_node, require_node


def singleton(spec: ChildLike, /) -> ChildSpec[Any]:
    """A child that one node runs and the others stand by for. Give it to a supervisor on each.

    `spec` must have a `Global` name, which is how it is reached. When its node crashes, leaves or
    disconnects, another takes over with a fresh state and a higher `fencing_token`. Losing the name
    is not counted as a restart. Its supervisor handles any other exit as the spec says, and the
    name goes to the first node that claims it.

    Raises:
        ValueError: The spec has no `Global` name.
    """
    inner = build_spec(spec)
    if not isinstance(inner.name, Global):
        raise ValueError(
            f"{inner!r} needs a global name to be a singleton: give name=otp.Global(key)"
        )
    encode_key(inner.name)
    return child(
        run_singleton,
        inner,
        id=inner.id,
        restart=inner.restart,
        significant=inner.significant,
        backoff=inner.backoff,
        modules=(),
        shutdown=inf,  # The instance has a shutdown time of its own.
    )


class _LeaderContext(RootProcessManager[Pid]):
    """Runs one instance. It claims the name first, so that losing the claim is not a crash."""

    def __init__(self, node: Node, spec: ChildSpec[Any], name: Global) -> None:
        super().__init__(spec)
        self._node = node
        self._name = name
        self.was_ignored = False

    async def _start_root(self) -> Pid:
        process = create_process(self._spec, self.group)
        pid = process.pid
        try:
            await self._node.register(self._name, pid, is_singleton=True)
            if _is_tree_stopping():
                raise NodeLeaving("the tree began to stop during the claim")
        except BaseException:
            process.set_exit_reason(NOPROC, is_own=False)
            process.finalize_exit()
            raise
        await self._start_root_process(process)
        self.was_ignored = process.started_at is None
        return pid


def _is_tree_stopping() -> bool:
    """Whether a process that encloses the current task, and so will stop it, is stopping."""
    task = trio.lowlevel.current_task()
    while task.parent_nursery is not None:
        task = task.parent_nursery.parent_task
        process = task.context.get(process_var)
        # A `trio.run` in a thread inherits the context of a process in another run.
        if process is None or process.runtime is not current_runtime():
            continue
        if process.status is not EXITED and process.is_stopping:
            return True
    return False


async def _wait_for_next_node(old_node: Node) -> Node:
    """The node may be a child too, which is stopped and started again."""
    while (node := find_node()) is None or node.is_leaving:  # noqa: ASYNC110
        await trio.sleep(old_node.settings.heartbeat_interval / 10)
    return node


@enable_ki_protection
async def run_singleton(spec: ChildSpec[Any], *, task_status: trio.TaskStatus[None]) -> object:
    node, process = require_node("a singleton"), require_process("a singleton")
    name = spec.name
    assert isinstance(name, Global)
    key = encode_key(name)

    def report_started() -> None:
        if process.status is STARTING:
            task_status.started()

    reason: object = SHUTDOWN
    while True:
        if node.is_leaving:
            report_started()
            node = await _wait_for_next_node(node)
        session = node.session
        if session is None or not session.names.is_free(key) or _is_tree_stopping():
            report_started()
            await node.wait_for_change()
            continue
        node.handovers.begin(key)
        if not node.grants_names():
            report_started()  # Its siblings need not wait for the broker's grace period.
        try:
            with contextlib.suppress(AlreadyStarted):
                leader = _LeaderContext(node, spec, name)
                async with leader as pid:
                    if leader.was_ignored and process.status is STARTING:
                        return IGNORE
                    report_started()
                    reason = await pid.wait()
                if reason is NORMAL or not node.is_leaving:
                    break
        except (ProcessExited, StartFailed) as failure:
            reason = failure.reason
            if reason is not NOCONNECTION or session.is_up:
                break
        except NodeLeaving:
            continue
    # As with a link: the instance's crash has been logged, and this exit is not a second crash.
    process.cancel(reason)
    return await trio.sleep_forever()
