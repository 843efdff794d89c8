"""Letting calls with `wait_for_restart=True` wait while a singleton moves to another node."""

from __future__ import annotations

from collections.abc import Callable

from trio.lowlevel import enable_ki_protection

from .._process.calls import Caller
from .._process.endpoint import Endpoint, Envelope, PendingCall
from .._process.errors import NoProcess, ProcessExited
from .._process.null_endpoint import NullEndpoint
from .._process.propagation import annotate_envelope
from .._process.reasons import NOPROC
from .._process.runtime import Runtime
from .._util.timer_queue import TimerCallback
from ._keys import format_key


class Handovers:
    """The singleton names that have no owner at present. It outlives the node's incarnations.

    Args:
        timeout: The seconds after which a name without an owner is an ordinary free name.
        find_owner: Returns the current owner of the name with a given key.
    """

    def __init__(
        self, runtime: Runtime, timeout: float, find_owner: Callable[[bytes], Endpoint | None]
    ) -> None:
        self.runtime = runtime
        self.calls: dict[PendingCall, RetryingCaller] = {}  # by the application's caller
        self._timeout = timeout
        self._find_owner = find_owner
        self._vacancies: dict[bytes, _Vacancy] = {}

    def resolve_name(self, key: bytes) -> Endpoint:
        return (
            self._find_owner(key) or self._vacancies.get(key) or NullEndpoint("", format_key(key))
        )

    def begin(self, key: bytes) -> None:
        if key not in self._vacancies:
            vacancy = self._vacancies[key] = _Vacancy(self, key)
            self.runtime.timers.schedule(vacancy.timer, self.runtime.timers.now() + self._timeout)

    def finish(self, key: bytes) -> None:
        """Resume the waiting senders, because the name has an owner or the timeout has passed."""
        if vacancy := self._vacancies.pop(key, None):
            self.runtime.timers.cancel(vacancy.timer)
            vacancy.resume_waiters()

    def finish_all(self) -> None:
        for key in list(self._vacancies):
            self.finish(key)

    def intercept_call(self, key: bytes, envelope: Envelope) -> bool:
        """Take over the call in `envelope` if it has `wait_for_restart=True`."""
        caller = envelope[2]
        if caller is None or not caller._wait_for_restart or isinstance(caller, RetryingCaller):
            return False
        retrying_caller = self.calls[caller] = RetryingCaller(self, key, envelope, caller)
        retrying_caller.send_request()
        return True

    def cancel_call(self, caller: PendingCall) -> None:
        if retrying_caller := self.calls.pop(caller, None):
            retrying_caller._abort(None)


class RetryingCaller(Caller):
    """Makes a call for `caller`, and repeats it if the owner changes before the request begins."""

    __slots__ = ("_caller", "_endpoint", "_handovers", "_key", "_request")

    _endpoint: Endpoint  # of the current attempt

    def __init__(
        self, handovers: Handovers, key: bytes, request: Envelope, caller: PendingCall
    ) -> None:
        super().__init__(caller.pid, None, True)
        self._handovers = handovers
        self._key = key
        self._request = annotate_envelope(request)  # A retry runs in another task.
        self._caller = caller

    def send_request(self) -> None:
        kind, args, _ = self._request
        self._holder = self._blocked_by = self._endpoint = self._handovers.resolve_name(self._key)
        try:
            self._endpoint.deliver((kind, args, self))
        except Exception as error:  # The arguments are not serializable.
            self._fail(error)

    @enable_ki_protection
    def reply(self, value: object) -> None:
        if self._holder is not None:
            self._handovers.calls.pop(self._caller, None)
            self._caller.reply(value)
        super().reply(None)

    @enable_ki_protection
    def _fail(self, error: BaseException) -> None:
        if self._holder is None:
            return
        self._abort(None)
        # A handler's own nested call can raise these too, but then the owner is unchanged.
        if isinstance(error, NoProcess | ProcessExited) and not error.begun:
            endpoint = self._handovers.resolve_name(self._key)
            if endpoint is not self._endpoint and type(self._endpoint) is not NullEndpoint:
                self.send_request()
                return
        self._handovers.calls.pop(self._caller, None)
        self._caller._fail(error)


class _Vacancy(NullEndpoint):
    """A singleton's name between two owners. It is a free name to senders that do not wait."""

    __slots__ = ("_handovers", "_key", "_waiters", "timer", "timers")

    def __init__(self, handovers: Handovers, key: bytes) -> None:
        super().__init__("", format_key(key))
        self.timers = handovers.runtime.timers
        self.timer = TimerCallback(lambda: handovers.finish(key))
        self._handovers = handovers
        self._key = key
        self._waiters: dict[PendingCall, None] = {}

    @enable_ki_protection
    def deliver(self, envelope: Envelope) -> None:
        if isinstance(caller := envelope[2], RetryingCaller):
            self._waiters[caller] = None
        elif not self._handovers.intercept_call(self._key, envelope):
            super().deliver(envelope)

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        self._waiters[caller] = None

    def remove_caller(self, caller: PendingCall) -> None:
        self._waiters.pop(caller, None)
        self._handovers.cancel_call(caller)

    def resume_waiters(self) -> None:
        # Both `RetryingCaller` and `cast_wait` resolve the name again after this error.
        for caller in list(self._waiters):
            caller._fail(ProcessExited(None, NOPROC, begun=False))
