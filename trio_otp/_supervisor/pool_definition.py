"""`pool`: the spec of a pool, and its options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, TypeVar, Unpack, overload

from .._process.options import CHILD_VALIDATORS, SERVER_VALIDATORS, ChildOptions
from .._process.spec import Behaviour, ChildSpec, build_spec, get_server_class
from .._util.formatting import format_id
from .._util.validation import check_options, make_int_validator, pop_options
from .definitions import DynamicSupervisor, add_default_id
from .options import DYNAMIC_VALIDATORS
from .pool import PoolProcess

B = TypeVar("B", bound=Behaviour)
T = TypeVar("T")

_FLAG_VALIDATORS: Final = {
    name: DYNAMIC_VALIDATORS[name] for name in ("max_restarts", "max_seconds")
}
_POOL_VALIDATORS: Final = _FLAG_VALIDATORS | {
    name: validator
    for name, validator in CHILD_VALIDATORS.items()
    if name not in ("trap_exit", "graceful", "type")
}


class PoolOptions(ChildOptions, total=False):
    """`ChildOptions` for the pool itself, and its restart limit.

    `ServerOptions` apply to the workers. `mailbox_size` and `on_full` apply to the pool's queue.

    Attributes:
        max_restarts: The pool shuts down if one worker is restarted more often than this (3) in
            `max_seconds`. The exit of a worker that has begun a request does not count.
        max_seconds: The length of that window (5).
    """

    max_restarts: int
    max_seconds: float


class _Pool(DynamicSupervisor, id="pool"):
    _otp_process = PoolProcess
    _otp_is_wrapper = True

    def __init__(self, worker_spec: ChildSpec[object], size: int, flags: dict[str, object]) -> None:
        vars(self).update(flags)
        self._worker_spec = worker_spec
        self.size = size

    def children(self) -> list[ChildSpec[object]]:
        return [self._worker_spec._replace(id=number) for number in range(1, self.size + 1)]


@overload
def pool(target: ChildSpec[T], /, *, size: int, **options: Unpack[PoolOptions]) -> ChildSpec[T]: ...
@overload
def pool(
    target: Callable[..., B], /, *, size: int, **options: Unpack[PoolOptions]
) -> ChildSpec[B]: ...
def pool(target: object, /, *, size: int, **options: Unpack[PoolOptions]) -> ChildSpec[object]:
    """The spec of a supervisor of identical servers, whose address is used like a server's.

    Calls, casts and other messages wait in one queue, and each goes to the next idle worker. A
    worker's crash fails only the requests that it was running. A graceful stop drains the queue.

    Args:
        target: A `GenServer` class, a `functools.partial` of one, or a spec, which may be
            isolated. The workers are permanent, and their ids are 1 to `size`.
        size: The number of workers.
        options: See `PoolOptions`.
    """
    make_int_validator(1)("size", size)
    child_options = check_options(options, _POOL_VALIDATORS)
    flags = pop_options(child_options, _FLAG_VALIDATORS)
    server_options = pop_options(child_options, SERVER_VALIDATORS)
    spec = build_spec(target, (), server_options)
    cls = get_server_class(spec)
    if spec.type != "worker" or not hasattr(cls, "__otp__"):
        kind = "a supervisor" if spec.type != "worker" else format_id(cls)
        raise TypeError(f"the workers of a pool must be GenServers, not {kind}")
    if spec.name is not None or spec.significant:
        raise ValueError(
            f"a worker of a pool takes neither name= nor significant=: "
            f"remove them from {format_id(cls)}, and pass them to otp.pool"
        )
    # The pool's queue holds the requests that have not begun, so there is no mailbox to keep.
    spec = spec._replace(restart="permanent", keep_mailbox=False)
    return build_spec(_Pool, (spec, size, flags), add_default_id(child_options))
