"""Child specs: frozen descriptions of how to start, restart and stop a process."""

from __future__ import annotations

import functools
import operator
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from math import inf
from types import FunctionType, MappingProxyType
from typing import (
    Any,
    ClassVar,
    Final,
    Generic,
    Literal,
    Protocol,
    Self,
    TypeVar,
    TypeVarTuple,
    Unpack,
    get_origin,
    overload,
)

from trio import TaskStatus

from .._util.formatting import format_id
from .._util.signatures import check_target, get_annotated_names
from .._util.validation import Validator, check_options
from .addresses import Name
from .backoff import Backoff
from .endpoint import Endpoint
from .options import (
    CHILD_VALIDATORS,
    SERVER_VALIDATORS,
    ChildOptions,
    ChildType,
    DebugOption,
    HandlerContext,
    OnFull,
    Restart,
)

S_co = TypeVar("S_co", covariant=True)
B = TypeVar("B", bound="Behaviour")
T = TypeVar("T")
Args = TypeVarTuple("Args")

DEFAULT_SHUTDOWN: dict[ChildType, float] = {"worker": 5, "supervisor": inf}
_SETTINGS_CACHE_SIZE: Final = 512
_NO_KEYWORDS: Mapping[str, object] = MappingProxyType({})


@dataclass(frozen=True, slots=True, eq=False)
class Settings:
    """The fields of a spec that many children share. See `ChildOptions`.

    Each task needs one, so deriving and validating it are cached by its identity.
    """

    modules: tuple[str, ...] = ()
    takes_task_status: bool = False
    restart: Restart = "permanent"
    shutdown: float | Literal["brutal_kill"] = DEFAULT_SHUTDOWN["worker"]
    significant: bool = False
    type: ChildType = "worker"
    backoff: Backoff | None = None
    keep_mailbox: bool = False
    mailbox_size: int = 5_000_000
    on_full: OnFull = "raise"
    start_timeout: float = inf
    trap_exit: bool | None = None
    graceful: bool | None = None
    debug: tuple[DebugOption, ...] = ()
    handler_timeout: float = inf
    idle_timeout: float = inf
    hibernate_after: float = inf
    context: HandlerContext = "server"
    passivate_after: float = inf  # Set only by a keyed supervisor.
    process_class: Callable[..., Endpoint] | None = None  # Set only by `isolated`.
    has_idle_options: bool = field(init=False)

    def __post_init__(self) -> None:
        earliest_timeout = min(self.idle_timeout, self.hibernate_after, self.passivate_after)
        object.__setattr__(self, "has_idle_options", earliest_timeout != inf)


_DEFAULT_SETTINGS: Final = Settings()
_get_setting_values: Final = operator.attrgetter(*(setting.name for setting in fields(Settings)))


@functools.lru_cache(_SETTINGS_CACHE_SIZE, typed=True)
def _derive_settings(settings: Settings, /, **changes: Any) -> Settings:
    return replace(settings, **changes)


def _expose_setting(name: str) -> Any:
    return property(operator.attrgetter(f"_settings.{name}"))


_set_field = object.__setattr__


class ChildSpec(Generic[S_co]):
    """How to start, restart and stop a process. Built by `child`, and frozen.

    The process runs `target(*args, **kwargs)`. The other attributes are its `ChildOptions`.
    """

    # Children that differ only in their id, name or arguments share one `Settings`.
    __slots__ = ("_settings", "args", "id", "kwargs", "name", "target")

    target: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    id: object
    name: Name | None
    _settings: Settings

    modules: tuple[str, ...] = _expose_setting("modules")
    takes_task_status: bool = _expose_setting("takes_task_status")
    restart: Restart = _expose_setting("restart")
    shutdown: float | Literal["brutal_kill"] = _expose_setting("shutdown")
    significant: bool = _expose_setting("significant")
    type: ChildType = _expose_setting("type")
    backoff: Backoff | None = _expose_setting("backoff")
    keep_mailbox: bool = _expose_setting("keep_mailbox")
    mailbox_size: int = _expose_setting("mailbox_size")
    on_full: OnFull = _expose_setting("on_full")
    start_timeout: float = _expose_setting("start_timeout")
    trap_exit: bool | None = _expose_setting("trap_exit")
    graceful: bool | None = _expose_setting("graceful")
    debug: tuple[DebugOption, ...] = _expose_setting("debug")
    handler_timeout: float = _expose_setting("handler_timeout")
    idle_timeout: float = _expose_setting("idle_timeout")
    hibernate_after: float = _expose_setting("hibernate_after")
    context: HandlerContext = _expose_setting("context")

    def __init__(
        self,
        target: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        id: object,
        name: Name | None,
        settings: Settings,
    ) -> None:
        _set_field(self, "target", target)
        _set_field(self, "args", args)
        _set_field(self, "kwargs", MappingProxyType(dict(kwargs)) if kwargs else _NO_KEYWORDS)
        _set_field(self, "id", id)
        _set_field(self, "name", name)
        _set_field(self, "_settings", settings)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"a ChildSpec is frozen: use otp.child(spec, {name}=...)")

    def _get_fields(self) -> tuple[object, ...]:
        return self.target, self.args, dict(self.kwargs), self.id, self.name

    def __reduce__(self) -> tuple[object, ...]:
        return ChildSpec, (*self._get_fields(), self._settings)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ChildSpec)
            and other._get_fields() == self._get_fields()
            and _get_setting_values(other._settings) == _get_setting_values(self._settings)
        )

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        # Arguments are omitted because they often hold secrets.
        return f"<ChildSpec {format_id(self.id)}: {self.restart} {self.type}>"

    def _replace(self, **changes: Any) -> ChildSpec[S_co]:
        pop = changes.pop
        target, id, name = pop("target", self.target), pop("id", self.id), pop("name", self.name)
        args, kwargs = pop("args", self.args), pop("kwargs", self.kwargs)
        settings = _derive_settings(self._settings, **changes) if changes else self._settings
        return ChildSpec(target, args, kwargs, id, name, settings)


class Behaviour:
    """The base of `GenServer` and `Supervisor`: a class that describes a process."""

    __slots__ = ()
    _otp_keywords: ClassVar[Mapping[str, object]] = {}  # Of this class only, not of its bases.
    _otp_spec: ClassVar[ChildSpec[object]]
    _otp_process: ClassVar[Callable[..., Endpoint]]
    # Whether its first argument is the spec of the server to which it forwards messages.
    _otp_is_wrapper: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Unpack[ChildOptions]) -> None:
        super().__init_subclass__()
        _validate_class_body(cls)
        # `dataclass(slots=True)` creates the class again, from its attributes and no keywords.
        own_keywords = check_options(options, CHILD_VALIDATORS)
        cls._otp_keywords = own_keywords or vars(cls).get("_otp_keywords", {})
        keywords: dict[str, object] = {}
        for base in reversed(cls.__mro__):
            keywords |= vars(base).get("_otp_keywords", {})
        modules = tuple(
            name
            for name in dict.fromkeys(base.__module__ for base in cls.__mro__)
            if name.split(".")[0] not in ("trio_otp", "builtins")
        )
        cls._otp_spec = _apply_changes(
            ChildSpec(cls, (), {}, cls, None, Settings(modules)), keywords
        )

    @classmethod
    def child_spec(cls, *args: Any, **kwargs: Any) -> ChildSpec[Self]:
        """The spec that `child(cls, *args)` starts from. Override it to derive options."""
        return _make_spec(cls, args, kwargs, {})


def _validate_class_body(cls: type) -> None:
    """Reject an option that is written as a class attribute, where it would have no effect."""
    names = ("restart", "shutdown", "mailbox_size", "on_full", "start_timeout", "keep_mailbox")
    for name in (*names, "handler_timeout", "hibernate_after", "context"):
        if name not in vars(cls) or name in get_annotated_names(cls):
            continue  # With an annotation it is a field that happens to have that name.
        try:
            CHILD_VALIDATORS[name](name, vars(cls)[name])
        except (TypeError, ValueError):
            continue
        raise TypeError(f"{name} is a class keyword: `class {cls.__name__}(..., {name}=...):`")


class _StartFunction(Protocol[*Args]):
    """An async function whose `task_status` is keyword-only and has no default."""

    def __call__(self, *args: *Args, task_status: TaskStatus[Any]) -> Awaitable[object]: ...


@overload
def child(target: ChildSpec[T], /, **options: Unpack[ChildOptions]) -> ChildSpec[T]: ...
@overload
def child(
    target: Callable[[*Args], B], /, *args: *Args, **options: Unpack[ChildOptions]
) -> ChildSpec[B]: ...
@overload
def child(
    target: Callable[[*Args], Awaitable[object]], /, *args: *Args, **options: Unpack[ChildOptions]
) -> ChildSpec[Any]: ...
@overload
def child(
    target: _StartFunction[*Args], /, *args: *Args, **options: Unpack[ChildOptions]
) -> ChildSpec[Any]: ...
@overload
def child(
    target: Callable[[*Args, TaskStatus[Any]], Awaitable[object]],
    /,
    *args: *Args,
    **options: Unpack[ChildOptions],
) -> ChildSpec[Any]: ...
@overload
def child(
    target: tuple[object, ...], /, *args: object, **options: Unpack[ChildOptions]
) -> ChildSpec[Any]: ...
def child(target: object, /, *args: object, **options: object) -> ChildSpec[Any]:
    """Build a child spec. An invalid one raises `TypeError` or `ValueError` here.

    Args:
        target: A `GenServer` or `Supervisor` class, an async function, a `functools.partial` of
            one of these, a `(target, *args)` tuple, or a spec to override. A function with a
            `task_status` parameter has started once it calls `task_status.started()`.
        args: Passed to the class or function at every start.
        options: See `ChildOptions`.
    """
    return build_spec(target, args, options)


# The class whose `child_spec` is running. That method may call `child` on the same class.
_child_spec_in_progress: ContextVar[object] = ContextVar("trio_otp.child_spec", default=None)
_DEFAULT_CHILD_SPEC = vars(Behaviour)["child_spec"].__func__


def build_spec(
    target: Any,
    args: tuple[object, ...] = (),
    options: Mapping[str, object] = _NO_KEYWORDS,
    validators: Mapping[str, Validator] = CHILD_VALIDATORS,
) -> ChildSpec[Any]:
    changes = check_options(options, validators) if options else {}
    if isinstance(target, ChildSpec):
        if args:
            raise TypeError(f"{target!r} has its arguments already: pass only options with it")
        return _apply_changes(target, changes)
    if isinstance(target, tuple) and target:
        return build_spec(target[0], (*target[1:], *args), options, validators)
    kwargs = _NO_KEYWORDS
    while isinstance(target, functools.partial):
        target, args, kwargs = target.func, (*target.args, *args), {**target.keywords, **kwargs}
    if not isinstance(target, (type, FunctionType)):
        target = get_origin(target) or target  # `Box[int]`
    if not isinstance(target, type):
        return _make_spec(target, args, kwargs, changes)
    if not issubclass(target, Behaviour):
        raise TypeError(f"{format_id(target)} must be a subclass of GenServer or Supervisor")
    if Behaviour in target.__bases__:
        raise TypeError(f"{format_id(target)} cannot be started directly: subclass it")
    if not overrides_child_spec(target) or _child_spec_in_progress.get() is target:
        return _make_spec(target, args, kwargs, changes)
    token = _child_spec_in_progress.set(target)
    try:
        spec = target.child_spec(*args, **kwargs)
    finally:
        _child_spec_in_progress.reset(token)
    if not isinstance(spec, ChildSpec):
        raise TypeError(f"{format_id(target)}.child_spec must return a spec built by otp.child")
    return _apply_changes(spec, changes)


def get_server_class(spec: Any) -> Any:
    """Return the target that handles the messages for `spec`, inside any wrappers."""
    while getattr(spec.target, "_otp_is_wrapper", False):
        spec = spec.args[0]
    return spec.target


def overrides_child_spec(cls: type[Behaviour]) -> bool:
    return getattr(cls.child_spec, "__func__", None) is not _DEFAULT_CHILD_SPEC


def _make_spec(
    target: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    changes: dict[str, object],
) -> ChildSpec[Any]:
    takes_status = check_target(target, args, kwargs)
    if isinstance(target, type) and issubclass(target, Behaviour):
        if args or kwargs:
            changes["args"], changes["kwargs"] = args, kwargs
        return _apply_changes(target._otp_spec, changes)
    id = target if isinstance(target, Hashable) else type(target)
    settings = _derive_settings(
        _DEFAULT_SETTINGS, modules=(target.__module__,), takes_task_status=takes_status
    )
    if hasattr(target, "_default_id"):
        default_id = target._default_id(*args, **kwargs)
        changes.setdefault("id", changes.get("name") or default_id)
    if hasattr(target, "graceful"):
        changes.setdefault("graceful", bool(target.graceful))
    return _apply_changes(ChildSpec(target, args, kwargs, id, None, settings), changes)


def _apply_changes(spec: ChildSpec[T], changes: dict[str, Any]) -> ChildSpec[T]:
    if not changes:
        return spec
    # A default that was derived from a changed option is derived again.
    if changes.get("name") is not None and (spec.id is spec.target or spec.id is spec.name):
        changes.setdefault("id", changes["name"])
    if "type" in changes and spec.shutdown == DEFAULT_SHUTDOWN[spec.type]:
        changes.setdefault("shutdown", DEFAULT_SHUTDOWN[changes["type"]])
    new_spec = spec._replace(**changes)
    if problem := _find_conflict(new_spec._settings, isinstance(spec.target, type)):
        raise ValueError(f"{format_id(new_spec.id)} {problem}")
    return new_spec


@functools.lru_cache(_SETTINGS_CACHE_SIZE)
def _find_conflict(settings: Settings, is_class: bool) -> str | None:
    """Describe a combination of options that is invalid, if there is one."""
    problem = None
    if settings.significant and settings.restart == "permanent":
        problem = (
            "is permanent, so it cannot be significant: use restart='transient' or 'temporary'"
        )
    elif settings.debug and not is_class:
        problem = "is a function: only servers and supervisors take debug="
    elif settings.backoff is not None and settings.restart == "temporary":
        problem = "is temporary, so it has no restarts for backoff= to delay"
    elif not is_class or settings.type == "supervisor":
        for name in SERVER_VALIDATORS:
            if getattr(settings, name) != getattr(_DEFAULT_SETTINGS, name):
                problem = f"is not a server: only a GenServer takes {name}="
    return problem


def retarget(spec: ChildSpec[T], target: Callable[..., object]) -> ChildSpec[T]:
    """Return `spec` for new code. The id is kept, so it describes the same child."""
    changes: dict[str, object] = {"takes_task_status": check_target(target, spec.args, spec.kwargs)}
    old_target: Any = spec.target
    if isinstance(target, type) and issubclass(target, Behaviour):
        # Options that came from the old class's keywords now come from the new class's.
        for name in CHILD_VALIDATORS.keys() - {"id", "name", "significant"}:
            if getattr(spec, name) == getattr(old_target._otp_spec, name):
                changes[name] = getattr(target._otp_spec, name)
    return spec._replace(target=target, **changes)
