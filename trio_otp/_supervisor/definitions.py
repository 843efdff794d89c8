"""The ways to describe a supervisor: a subclass, or a call with a list of children."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from math import inf
from typing import Any, ClassVar, Unpack

from .._process.addresses import Address, make_route
from .._process.options import CHILD_VALIDATORS, SERVER_VALIDATORS
from .._process.reasons import Ignore
from .._process.spec import Behaviour, ChildSpec, build_spec
from .._util.validation import Validator, check_options, check_seconds, pop_options
from .dynamic import DynamicSupervisorProcess
from .keyed import KeyedTemplate
from .options import (
    DYNAMIC_VALIDATORS,
    STATIC_VALIDATORS,
    ChildLike,
    DynamicSupervisorOptions,
    SupervisorOptions,
    build_child_specs,
)
from .policy import AutoShutdown, RestartLimit, Strategy, SupervisorFlags
from .process import SupervisorProcess
from .refs import DynamicSupervisorRef, SupervisorRef
from .static import StaticSupervisorProcess

# A supervisor always traps exits and is always graceful.
_CHILD_VALIDATORS = {
    name: validator
    for name, validator in CHILD_VALIDATORS.items()
    if name not in ("trap_exit", "graceful", *SERVER_VALIDATORS)
}


def _split_options(
    options: Mapping[str, object], validators: Mapping[str, Validator]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate a supervisor's flags from the options that it has as a child."""
    child_options = check_options(options, {**_CHILD_VALIDATORS, **validators})
    return pop_options(child_options, validators), child_options


class _Definition(Behaviour, type="supervisor"):
    _otp_validators: ClassVar[Mapping[str, Validator]] = {}

    max_restarts: int = 3
    max_seconds: float = 5

    def __init_subclass__(cls, **options: Any) -> None:
        if "init" in vars(cls) or not callable(cls.children):
            raise TypeError(f"{cls.__name__} must return its children from a method `children`")
        flags, child_options = _split_options(options, cls._otp_validators)
        super().__init_subclass__(**child_options)
        for name, value in flags.items():
            setattr(cls, name, value)

    def children(self) -> Iterable[ChildLike] | Ignore | Awaitable[Iterable[ChildLike] | Ignore]:
        """The children in start order, or `IGNORE`. Called at each start; may be `async def`."""
        return ()

    def code_change(self, old_version: Any, extra: Any, /) -> Awaitable[None] | None:
        """Convert this instance during a hot code change. Its policy is then read again."""
        return None


class Supervisor(_Definition):
    """Subclass it and write `children`, for a supervisor that can be a child of another.

    Class keywords take `SupervisorOptions`: `class App(Supervisor, strategy="rest_for_one")`.
    The policy is also in attributes of the same names, which `__init__` may set.
    """

    _otp_validators = STATIC_VALIDATORS
    _otp_process = StaticSupervisorProcess

    strategy: Strategy = "one_for_one"
    auto_shutdown: AutoShutdown = "never"

    def __init_subclass__(cls, **options: Unpack[SupervisorOptions]) -> None:
        super().__init_subclass__(**options)

    @classmethod
    def ref(cls, address: Address) -> SupervisorRef:
        """A ref to the supervisor at `address`, which need not be running yet."""
        return SupervisorRef(make_route(address))


class DynamicSupervisor(_Definition):
    """A supervisor whose children have no order, and start and stop concurrently.

    It restarts one for one, and removes a child that is not restarted. Use it as it is, through
    `dynamic_supervisor`, or as a base class whose keywords take `DynamicSupervisorOptions`.
    """

    _otp_validators = DYNAMIC_VALIDATORS
    _otp_process: ClassVar[type[SupervisorProcess]] = DynamicSupervisorProcess

    max_children: int | None = None
    restart_limit: RestartLimit = "per_child"

    def __init_subclass__(cls, **options: Unpack[DynamicSupervisorOptions]) -> None:
        super().__init_subclass__(**options)

    @classmethod
    def ref(cls, address: Address) -> DynamicSupervisorRef:
        """A ref to the dynamic supervisor at `address`, which need not be running yet."""
        return DynamicSupervisorRef(make_route(address))


class _InlineDefinition:
    """A definition that was given as arguments."""

    def __init__(self, flags: Mapping[str, object], specs: list[ChildSpec[object]]) -> None:
        vars(self).update(flags)
        self._specs = specs

    def children(self) -> list[ChildSpec[object]]:
        return self._specs


class _InlineSupervisor(_InlineDefinition, Supervisor, id="supervisor"):
    pass


class _InlineDynamicSupervisor(_InlineDefinition, DynamicSupervisor, id="dynamic_supervisor"):
    pass


class _InlineKeyedSupervisor(DynamicSupervisor, id="keyed_supervisor"):
    _otp_is_keyed = True

    def __init__(self, flags: Mapping[str, object], template: KeyedTemplate) -> None:
        vars(self).update(flags)
        self.template = template


def add_default_id(options: Mapping[str, object]) -> Mapping[str, object]:
    """Make the name the default id. Otherwise the `id=` keyword of the class would be."""
    return options if options.get("name") is None else {"id": options["name"], **options}


def supervisor(
    children: Iterable[ChildLike] = (), **options: Unpack[SupervisorOptions]
) -> ChildSpec[Supervisor]:
    """The spec of a supervisor with these children, to nest in another or to run."""
    flags, child_options = _split_options(options, STATIC_VALIDATORS)
    specs = build_child_specs(children, SupervisorFlags(**flags), unique_ids=True)
    return build_spec(_InlineSupervisor, (flags, specs), add_default_id(child_options))


def dynamic_supervisor(
    children: Iterable[ChildLike] = (), **options: Unpack[DynamicSupervisorOptions]
) -> ChildSpec[DynamicSupervisor]:
    """The spec of a dynamic supervisor, to nest in another or to run.

    It has `children` at each of its starts.
    """
    flags, child_options = _split_options(options, DYNAMIC_VALIDATORS)
    specs = build_child_specs(children, SupervisorFlags(**flags), unique_ids=False)
    return build_spec(_InlineDynamicSupervisor, (flags, specs), add_default_id(child_options))


def keyed_supervisor(
    target: ChildSpec[object] | Callable[..., Behaviour],
    /,
    *,
    passivate_after: float = inf,
    **options: Unpack[DynamicSupervisorOptions],
) -> ChildSpec[DynamicSupervisor]:
    """The spec of a dynamic supervisor that starts a server for each `Keyed` address in use.

    A server that crashes is restarted, unless it is temporary. After any other exit, the next
    message starts a new one. Two instances of one key never overlap.

    Args:
        target: A `GenServer` class, a `functools.partial` of one, or a spec. The key is appended
            to its positional arguments.
        passivate_after: A server is stopped gracefully after this many idle seconds.
        options: `ServerOptions` and `keep_mailbox` apply to the servers, and the other options
            to the supervisor.
    """
    remaining = dict(options)
    server_options = pop_options(remaining, (*SERVER_VALIDATORS, "keep_mailbox"))
    check_options(server_options, CHILD_VALIDATORS)
    flags, child_options = _split_options(remaining, DYNAMIC_VALIDATORS)
    passivate_after = check_seconds("passivate_after", passivate_after)
    try:
        template = KeyedTemplate(target, passivate_after, server_options)
    except TypeError as error:
        error.add_note("keyed_supervisor passes the key as the last positional argument of target")
        raise
    return build_spec(_InlineKeyedSupervisor, (flags, template), add_default_id(child_options))
