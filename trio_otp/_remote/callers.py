"""The local representatives of callers that wait in another runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, Protocol

from trio.lowlevel import enable_ki_protection

from .._process.calls import Caller
from .._process.endpoint import STOP
from .._process.errors import ProcessExited
from .._util.formatting import safe_repr
from .peer import Peer
from .protocol import CallError, CallReply, Packed


class CallerOwner(Protocol):
    """The part of `Dispatcher` that replying needs."""

    peer: Peer
    callers: dict[int, RemoteCaller]
    report_error: Callable[[str], None]

    def pack_state(self, state: object) -> Packed: ...


class RemoteCaller(Caller):
    """Replying never raises, because it may be part of a process's exit."""

    # The dispatcher sets these after construction, which saves a Python call for each request.
    __slots__ = ("_call_id", "_owner")

    _call_id: int
    _owner: CallerOwner

    def _pack(self, value: object) -> Packed:
        return self._owner.peer.codec.pack(value)

    @enable_ki_protection
    def reply(self, value: object) -> None:
        if self._holder is not None:
            owner = self._owner
            outbox = owner.peer.outbox
            try:
                data = outbox.encode(CallReply(self._call_id, self._pack(value)))
            except Exception as error:
                owner.report_error(f"cannot reply to {owner.peer.name}: {safe_repr(error)}")
                self._fail(error)
                return
            outbox.append(data)
            owner.callers.pop(self._call_id, None)
        Caller.reply(self, None)

    @enable_ki_protection
    def _fail(self, error: BaseException) -> None:
        if self._holder is not None:
            peer = self._owner.peer
            peer.send(CallError(self._call_id, peer.codec.pack_or_repr(error)))
            self._owner.callers.pop(self._call_id, None)
            self._abort(None)


class _StateCaller(RemoteCaller):
    """Requests a state or a status, whose unserializable parts are still useful as text."""

    __slots__ = ()

    def _pack(self, value: object) -> Packed:
        return self._owner.pack_state(value)


class StopCaller(RemoteCaller):
    """Compares the exit reason with the requested one, whose identity serialization loses."""

    __slots__ = ("reason",)

    reason: object

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, ProcessExited) and error.reason is self.reason:
            self.reply(None)
        else:
            super()._fail(error)


CALLER_CLASSES: Final[dict[str, type[RemoteCaller]]] = {
    "$get_state": _StateCaller,
    "$get_status": _StateCaller,
    "$replace_state": _StateCaller,
    STOP: StopCaller,
}
