"""Starting one server per key, on its first message."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from threading import get_ident
from typing import Final

from trio.lowlevel import enable_ki_protection

from .._process.endpoint import (
    NOTIFICATION,
    Endpoint,
    Envelope,
    PendingCall,
    WaitingEnvelope,
    is_priority,
)
from .._process.errors import ChildError, NoProcess
from .._process.hosts import make_wrong_thread_error
from .._process.null_endpoint import reject_message
from .._process.process import Process
from .._process.propagation import annotate_envelope
from .._process.spec import Behaviour, ChildSpec, build_spec, overrides_child_spec
from .._process.states import RUNNING
from .._util.formatting import format_id
from .._util.signatures import check_target
from .process import SupervisorProcess

# Holds a message for a key in the mailbox of a keyed supervisor that has not started yet.
KEYED_MESSAGE: Final = "keyed_message"


class KeyedTemplate:
    """Builds the spec of the server for each key."""

    def __init__(self, target: object, passivate_after: float, options: dict[str, object]) -> None:
        # The spec is built and validated once, with `None` as a placeholder for the key.
        self._options = options
        self._passivate_after = passivate_after
        self._target = base = target
        if isinstance(target, ChildSpec):
            _check_is_server(target)
            check_target(target.target, (*target.args, None), target.kwargs)
            spec = target._replace(args=(*target.args, None))
        else:
            while isinstance(base, functools.partial):
                base = base.func
            if (
                isinstance(base, type)
                and issubclass(base, Behaviour)
                and overrides_child_spec(base)
            ):
                self._spec = None  # `child_spec` may depend on the key.
                self.server_class: object = base
                return
            spec = build_spec(target, (None,))
        self._spec = self._apply_options(spec)
        self.server_class = spec.target

    def _apply_options(self, spec: ChildSpec[object]) -> ChildSpec[object]:
        _check_is_server(spec)
        if spec.name is not None or spec.significant:
            raise ValueError(
                f"the key is the address of a keyed {format_id(spec.target)}, "
                "so it takes neither name= nor significant="
            )
        return build_spec(spec, (), self._options)._replace(
            # After a normal exit, the next message starts it.
            restart="temporary" if spec.restart == "temporary" else "transient",
            # The message that starts it has been accepted, even if `init` is still running.
            graceful=spec.target.graceful is not False if spec.graceful is None else spec.graceful,  # type: ignore[attr-defined]
            passivate_after=self._passivate_after,
        )

    def make_spec(self, key: Hashable) -> ChildSpec[object]:
        if (spec := self._spec) is None:
            return self._apply_options(build_spec(self._target, (key,)))._replace(id=key)
        return ChildSpec(
            spec.target, (*spec.args[:-1], key), spec.kwargs, key, None, spec._settings
        )


def _check_is_server(spec: ChildSpec[object]) -> None:
    if not isinstance(spec.target, type) or spec.type != "worker":
        found = format_id(spec.target) if spec.type == "worker" else "a supervisor or a pool"
        raise TypeError(f"keyed_supervisor requires a GenServer, not {found}")


class KeyEndpoint(Endpoint):
    """A key that has no server. Delivering a message to it starts one."""

    __slots__ = ("_key", "_supervisor", "timers", "waiting_on")

    starts_on_demand = True

    def __init__(self, supervisor: SupervisorProcess, key: Hashable) -> None:
        self._supervisor = supervisor
        self._key = key
        self.timers = supervisor.timers
        self.waiting_on = None if supervisor.status is RUNNING else (supervisor,)

    @property
    def path(self) -> str:
        return f"{self._supervisor.path}/{format_id(self._key)}"

    def get_server_class(self) -> object:
        template = self._supervisor.spec.args[-1]
        assert isinstance(template, KeyedTemplate)
        return template.server_class

    def has_capacity(self) -> bool:
        return self._supervisor.status is RUNNING and self._find_rejection() is None

    def _find_rejection(self) -> Exception | None:
        supervisor = self._supervisor
        if supervisor.is_shutting_down:
            return NoProcess(f"{self.path} cannot be started: {supervisor.path} is shutting down")
        if supervisor.is_full():
            limit = f"max_children={supervisor.flags.max_children}"
            message = f"{self.path} cannot be started: {supervisor.path} has reached {limit}"
            return ChildError(message, "max_children")
        return None

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        if (error := self._find_rejection()) is not None:
            caller._fail(error)
        else:
            self.deliver(envelope)
            caller.reply(None)

    @enable_ki_protection
    def deliver(self, envelope: Envelope) -> None:
        kind, _, caller = envelope
        supervisor = self._supervisor
        if supervisor.runtime.thread_id != get_ident():
            raise make_wrong_thread_error()
        if is_priority(kind) and kind != NOTIFICATION:
            reject_message(self, envelope)  # A system message or a stop starts nothing.
        elif (error := self._find_rejection()) is not None:
            detail = "" if isinstance(error, NoProcess) else str(error)
            supervisor.runtime.reporter.drop_message(self, envelope, "no_process", error, detail)
        elif supervisor.status is not RUNNING:
            if caller is not None:
                caller._transfer(supervisor)
            wrapper = (KEYED_MESSAGE, (self._key, annotate_envelope(envelope)))
            is_waiting = type(envelope) is WaitingEnvelope
            supervisor.deliver(
                WaitingEnvelope((*wrapper, None)) if is_waiting else (*wrapper, caller)
            )
        else:
            child = supervisor.add_child(supervisor.state.template.make_spec(self._key), "keyed")
            # The message is enqueued first, ahead of any that the constructor sends.
            forward_message(child.prepare_next_process(), envelope)
            child.start()


def forward_message(endpoint: Endpoint, envelope: Envelope) -> None:
    _, _, caller = envelope
    if caller is not None:
        caller._transfer(endpoint)
    if isinstance(endpoint, Process):
        endpoint.force_enqueue(envelope)
    else:
        endpoint.deliver(envelope)
