"""The children of one supervisor: their order, their indexes and their counts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from .._process.addresses import Address, Handle, resolve_address
from .._process.endpoint import Pid
from .._process.process import Process
from .._process.spec import ChildSpec
from .child import Child


class ChildTable:
    __slots__ = (
        "_by_previous_pid",
        "_children",
        "_duplicate_ids",
        "_indexes_default_ids",
        "active_count",
        "by_id",
        "initial_children",
        "significant_children",
        "supervisor_count",
        "task_count",
    )

    def __init__(self, *, indexes_default_ids: bool) -> None:
        self._children: dict[Child, None] = {}  # In start order.
        self.by_id: dict[object, Child] = {}
        # In a dynamic supervisor, all the children of one class share their default id.
        self._indexes_default_ids = indexes_default_ids
        self._duplicate_ids: dict[object, OrderedDict[Child, None]] = {}
        self._by_previous_pid: dict[Pid, Child] = {}
        self.initial_children: set[Child] = set()  # They must start before the supervisor has.
        self.significant_children: set[Child] = set()  # Those that have not finally exited.
        self.active_count = self.supervisor_count = self.task_count = 0

    def __iter__(self) -> Iterator[Child]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)

    def __contains__(self, child: object) -> bool:
        return child in self._children

    def add(self, child: Child) -> None:
        spec = child.spec
        self._children[child] = None
        is_indexed = spec.id is not spec.target or self._indexes_default_ids
        if is_indexed and self.by_id.setdefault(spec.id, child) is not child:
            self._duplicate_ids.setdefault(spec.id, OrderedDict())[child] = None
        self.supervisor_count += spec._settings.type == "supervisor"
        self.task_count += child.is_task

    def remove(self, child: Child) -> None:
        id = child.spec.id
        del self._children[child]
        duplicates = self._duplicate_ids.get(id) if self._duplicate_ids else None
        if self.by_id.get(id) is child:
            del self.by_id[id]
            if duplicates:
                self.by_id[id] = duplicates.popitem(last=False)[0]
        elif duplicates:
            duplicates.pop(child, None)
        if duplicates is not None and not duplicates:
            del self._duplicate_ids[id]
        self.supervisor_count -= child.spec._settings.type == "supervisor"
        self.task_count -= child.is_task

    def set_spec(self, child: Child, spec: ChildSpec[object]) -> None:
        """Replace the spec of `child` by one with the same id."""
        self.supervisor_count += (spec.type == "supervisor") - (child.spec.type == "supervisor")
        child.spec = spec
        self.significant_children.discard(child)
        if spec.significant and child.status != "stopped":
            self.significant_children.add(child)

    def move_to_front(self, children: Iterable[Child]) -> None:
        self._children = dict.fromkeys(children) | self._children

    def set_previous_pid(self, child: Child, pid: Pid | None) -> None:
        """Keep `pid` as an address of `child` while it is being restarted."""
        if (previous_pid := child.restart_state.previous_pid) is not pid:
            if previous_pid is not None:
                del self._by_previous_pid[previous_pid]
            if pid is not None:
                self._by_previous_pid[pid] = child
            child.get_restart_state().previous_pid = pid

    def find_by_address(self, address: Address) -> Child | None:
        """Return the child that `address` refers to, even between two instances."""
        child: object = address._route if isinstance(address, Handle) else address
        if isinstance(child, Pid) and child in self._by_previous_pid:
            child = self._by_previous_pid[child]
        elif not isinstance(child, Child) and isinstance(
            target := resolve_address(address), Process
        ):
            child = target.owner
        return child if isinstance(child, Child) and child in self._children else None

    def get_processes(self) -> list[Process]:
        return [child.process for child in self._children if child.process is not None]

    def clear(self) -> None:
        self._children.clear()
        self.by_id.clear()
        self._duplicate_ids.clear()
        self._by_previous_pid.clear()
        self.initial_children.clear()
        self.significant_children.clear()
