"""A table of processes by key, whose entries are removed as their process exits."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Literal

from trio.lowlevel import enable_ki_protection

from ._process.endpoint import ExitCallback, Pid
from ._process.errors import AlreadyStarted
from ._process.process import require_process
from ._util.signatures import is_async
from ._util.validation import make_choice_validator

Keys = Literal["unique", "duplicate"]
_DUPLICATE_KEYS_MESSAGE = "a Via name requires a Registry with unique keys, not keys='duplicate'"


class Registry:
    """Names that are created at run time, and groups of subscribers.

    It is a plain object, not a process: nothing has to start it, and it cannot crash. With
    `"unique"` keys, `Via(registry, key)` is a name. With `"duplicate"` keys, any number of
    processes share a key, each with one entry.
    """

    def __init__(self, keys: Keys = "unique") -> None:
        make_choice_validator(Keys)("keys", keys)
        self._has_unique_keys = keys == "unique"
        self._entries: dict[Hashable, dict[Pid, object]] = {}
        self._keys_by_pid: dict[Pid, dict[Hashable, None]] = {}
        self._entry_count = 0
        self._exit_listener = ExitCallback(self._remove_entries)

    def __repr__(self) -> str:
        keys = "unique" if self._has_unique_keys else "duplicate"
        return f"<Registry of {self._entry_count} {keys} keys>"

    def count(self) -> int:
        """Return the number of entries."""
        return self._entry_count

    def register(self, key: Hashable, value: object = None) -> None:
        """Register the current process under `key`. If it is already, replace its value.

        Raises:
            AlreadyStarted: The keys are unique, and another process has this one.
        """
        if not self._add_entry(key, require_process("Registry.register").pid, value):
            raise AlreadyStarted(key, self.whereis_name(key))

    def unregister(self, key: Hashable) -> None:
        """Remove the current process's entry under `key`, if it has one."""
        self._remove_entry(key, require_process("Registry.unregister").pid)

    def lookup(self, key: Hashable) -> list[tuple[Pid, Any]]:
        """The processes under `key` with their values, oldest first."""
        return list(self._entries.get(key, {}).items())

    def keys(self, pid: Pid | None = None) -> list[Any]:
        """The keys of one process, or by default every key in use."""
        return list(self._entries if pid is None else self._keys_by_pid.get(pid, ()))

    def dispatch(self, key: Hashable, action: Callable[[Pid, Any], object]) -> None:
        """Call `action(pid, value)` for each entry under `key`, in the calling task.

        Raises:
            ExceptionGroup: What `action` raised, such as `MailboxFull`. One subscriber's failure
                does not affect the others.
        """
        if is_async(action):
            raise TypeError("dispatch takes a plain function: to await, loop over lookup(key)")
        failures = []
        for pid, value in self.lookup(key):
            try:
                action(pid, value)
            except Exception as error:
                failures.append(error)
        if failures:
            raise ExceptionGroup(f"dispatch failed for {len(failures)} of the entries", failures)

    # The `NameRegistry` protocol, for `Via`

    def register_name(self, key: Hashable, pid: Pid, /) -> bool:
        if not self._has_unique_keys:
            raise TypeError(_DUPLICATE_KEYS_MESSAGE)
        return self._add_entry(key, pid, None)

    def unregister_name(self, key: Hashable, /) -> None:
        if (pid := self.whereis_name(key)) is not None:
            self._remove_entry(key, pid)

    def whereis_name(self, key: Hashable, /) -> Pid | None:
        if not self._has_unique_keys:
            raise TypeError(_DUPLICATE_KEYS_MESSAGE)
        for pid in self._entries.get(key, ()):
            return pid
        return None

    @enable_ki_protection
    def _add_entry(self, key: Hashable, pid: Pid, value: object) -> bool:
        holders = self._entries.setdefault(key, {})
        if pid not in holders:
            if holders and self._has_unique_keys:
                return False
            self._entry_count += 1
        holders[pid] = value
        is_new = pid not in self._keys_by_pid
        self._keys_by_pid.setdefault(pid, {})[key] = None
        if is_new:
            pid._endpoint.add_exit_listener(self._exit_listener)
        return True

    @enable_ki_protection
    def _remove_entry(self, key: Hashable, pid: Pid) -> None:
        if key not in self._keys_by_pid.get(pid, ()):
            return
        self._entry_count -= 1
        del self._entries[key][pid], self._keys_by_pid[pid][key]
        if not self._entries[key]:
            del self._entries[key]
        if not self._keys_by_pid[pid]:
            del self._keys_by_pid[pid]
            pid._endpoint.remove_exit_listener(self._exit_listener)

    def _remove_entries(self, pid: Pid | None) -> None:
        if pid is not None:
            for key in self.keys(pid):
                self._remove_entry(key, pid)
