"""One end of the connection between a parent and its isolated child.

Calls, links and monitors are those of `_remote`. Everything else is a control message: a cast to
`CONTROL_KEY`, which orders it with the other messages, and which calls a method of the other end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Final

from .._process.endpoint import Endpoint, Envelope, Pid
from .._process.runtime import Runtime
from .._remote.dispatcher import Dispatcher, RequestShape
from .._remote.identities import Identities
from .._remote.outbox import Outbox
from .._remote.peer import Peer
from .._remote.protocol import Call, Cast, Packed
from .._server.state import get_fields
from .._util.timer_queue import TimerCallback
from ._codec import PickleCodec

PARENT_NODE: Final = "parent"
CHILD_NODE: Final = "isolated"
CONTROL_KEY: Final = 0  # No pid has this number.
_SWEEP_INTERVAL_SECONDS: Final = 10.0
_PLAIN_CODEC: Final = PickleCodec()


def send_control(outbox: Outbox, method_name: str, *args: object) -> None:
    """Call a method of the other end. A user's value in `args` must have been packed."""
    outbox.append(outbox.encode(Cast(CONTROL_KEY, method_name, _PLAIN_CODEC.pack_all(args))))


class _ControlEndpoint(Endpoint):
    """For a call, the method's last argument is the caller."""

    path = "the connection of an isolated child"

    def __init__(self, receiver: object) -> None:
        self._receiver = receiver

    def deliver(self, envelope: Envelope) -> None:
        method_name, args, caller = envelope
        getattr(self._receiver, method_name)(*args, *filter(None, [caller]))


class TrustingDispatcher(Dispatcher):
    """Accepts every request, as a local process does."""

    def _validate(self, request: RequestShape, message: Call | Cast) -> None:
        self._last_valid_request = request

    def pack_state(self, state: object) -> Packed:
        # The finalizer of a copy could close resources that the server still uses.
        has_finalizer = hasattr(state, "__del__")
        return self.peer.codec.pack_lenient(
            SimpleNamespace(**get_fields(state)) if has_finalizer else state
        )


class Connection:
    """`receiver` has a method for each control message of the other end."""

    def __init__(
        self,
        identities: Identities,
        peer_name: str,
        peer_incarnation: str,
        outbox: Outbox,
        make_dispatcher: Callable[[Peer, Identities, Callable[[str], None]], Dispatcher],
        receiver: object,
    ) -> None:
        self.identities = identities
        self.codec = PickleCodec(identities)
        self.peer = Peer(peer_name, peer_incarnation, identities, self.codec, outbox)
        self.peer.is_trusted = True
        # A rejected request fails its caller or is reported dropped, so there is no more to say.
        self.dispatcher = make_dispatcher(self.peer, identities, lambda description: None)
        self.send_control = functools.partial(send_control, outbox)
        self._exported_pids: list[Pid] = []
        self.export_endpoint(_ControlEndpoint(receiver), CONTROL_KEY)
        self._sweep_timer = TimerCallback(self._sweep)

    @property
    def runtime(self) -> Runtime:
        return self.identities.runtime

    def export_endpoint(self, endpoint: Endpoint, key: int) -> None:
        self._exported_pids.append(pid := Pid(endpoint, key))
        self.identities.export_pid(pid)

    def start_sweeping(self) -> None:
        timers = self.runtime.timers
        timers.schedule(self._sweep_timer, timers.now() + _SWEEP_INTERVAL_SECONDS)

    def _sweep(self) -> None:
        self.identities.sweep()
        self.start_sweeping()

    def close(self, reason: object) -> None:
        self.runtime.timers.cancel(self._sweep_timer)
        # Whether the other end had read a message makes no difference once it is gone.
        self.peer.outbox.finish_batch()
        self.dispatcher.close(len(self.peer.outbox.batches), reason)
        self._exported_pids.clear()
        self.identities.sweep()
