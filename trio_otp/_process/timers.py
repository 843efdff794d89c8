"""Messages that are sent after a delay."""

from __future__ import annotations

from math import inf

from trio.lowlevel import enable_ki_protection

from .._util.validation import check_seconds
from .addresses import Address, Route, make_route
from .endpoint import ACKED_NOTIFICATION, NOTIFICATION, Endpoint, Pid
from .null_endpoint import NullEndpoint
from .process import Process, current_process
from .runtime import current_runtime


class Timer:
    """A message that is scheduled to be sent. Returned by `send_after` and `send_interval`."""

    __slots__ = (
        "_deadline",
        "_interval",
        "_message",
        "_route",
        "_timers",
        "_unacked_endpoint",
        "_watched_endpoints",
    )

    def __init__(self, route: Route, message: object, seconds: float, repeats: bool) -> None:
        self._timers = current_runtime().timers
        if not self._timers.is_running:
            raise RuntimeError(
                "a timer requires an open supervisor or mailbox: use it inside "
                "`async with otp.open_supervisor():` or `async with otp.open_mailbox():`"
            )
        self._route = route
        self._message = message
        self._interval = seconds if repeats else None
        self._deadline = self._timers.now() + seconds
        self._unacked_endpoint: Endpoint | None = None  # It has not dequeued the last message.
        self._watched_endpoints: list[Endpoint] = []  # The exit of any one cancels the timer.
        if isinstance(route, Pid):
            self._watched_endpoints.append(route._endpoint)
        if repeats and (creator := current_process()) is not None:
            # Otherwise each restart of the creator would add one more interval timer.
            self._watched_endpoints.append(creator)
        self._timers.schedule(self, self._deadline)
        for endpoint in tuple(self._watched_endpoints):
            endpoint.add_exit_listener(self)

    @enable_ki_protection
    def cancel(self) -> bool:
        """Stop the timer, and return whether it was pending. Sent messages are not removed."""
        while self._watched_endpoints:
            self._watched_endpoints.pop().remove_exit_listener(self)
        self._message = self._unacked_endpoint = None
        return self._timers.cancel(self)

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        self.cancel()

    @property
    def _follows_restarts(self) -> bool:
        """Whether its message moves to the next instance with the rest of a mailbox."""
        return self._interval is None and not isinstance(self._route, Pid)

    def _on_dequeued(self) -> None:
        self._unacked_endpoint = None

    def _on_timeout(self) -> None:
        # An acknowledged message refers to its timer. An interval timer then knows when it is
        # dequeued, and `transfer_messages` can read `_follows_restarts`.
        message = self._message
        if self._interval is None:
            self.cancel()
        else:
            missed_count = (self._timers.now() - self._deadline) // self._interval
            self._deadline += (missed_count + 1) * self._interval
            self._timers.schedule(self, self._deadline)
        try:
            endpoint = self._route._endpoint
            if self._follows_restarts and isinstance(endpoint, Process):
                endpoint.deliver((ACKED_NOTIFICATION, (message, self), None))
            elif (
                self._interval is None
                or isinstance(endpoint, NullEndpoint)
                or endpoint.starts_on_demand
            ):
                endpoint.deliver((NOTIFICATION, (message,), None))
            elif endpoint is not self._unacked_endpoint and endpoint.whereis() is not None:
                self._unacked_endpoint = endpoint
                endpoint.deliver((ACKED_NOTIFICATION, (message, self), None))
        except BaseException as error:
            current_runtime().reporter.log_callback_error("the delivery of a timer message", error)


@enable_ki_protection
def send_after(address: Address, message: object, seconds: float) -> Timer:
    """Send a message after a delay.

    The timer outlives the process that created it, but is cancelled if `address` is a pid and that
    process exits. Any other address is resolved when the timer fires.
    """
    return Timer(make_route(address), message, check_seconds("seconds", seconds), repeats=False)


@enable_ki_protection
def send_interval(address: Address, message: object, seconds: float) -> Timer:
    """Send a message every `seconds`, skipping one while the previous one is still queued.

    It ends when it is cancelled, when the process that created it exits, or when `address` is a
    pid and that process exits.
    """
    if not 1e-6 <= check_seconds("seconds", seconds) < inf:
        raise ValueError(f"an interval must be finite and a microsecond or more, not {seconds!r}")
    return Timer(make_route(address), message, seconds, repeats=True)
