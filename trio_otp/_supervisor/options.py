"""The options of supervisors, and the validation of a list of children."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeAlias

from .._process.options import ChildOptions
from .._process.spec import Behaviour, ChildSpec, build_spec
from .._util.formatting import format_id, safe_repr
from .._util.validation import (
    Validator,
    check_options,
    check_positive_seconds,
    make_choice_validator,
    make_int_validator,
)
from .policy import AutoShutdown, RestartLimit, Strategy, SupervisorFlags

ChildLike: TypeAlias = (
    ChildSpec[object] | Callable[..., Behaviour | Awaitable[object]] | tuple[object, ...]
)
"""A spec, or anything that `child` builds one from: a class, a function, `(Counter, 0)`."""


class _IntensityOptions(ChildOptions, total=False):
    max_restarts: int
    max_seconds: float


class SupervisorOptions(_IntensityOptions, total=False):
    """`ChildOptions` for the supervisor itself, and its restart policy.

    Attributes:
        strategy: `"one_for_one"` (the default) restarts only the child that exited,
            `"rest_for_one"` also the later ones, and `"one_for_all"` every child.
        max_restarts: It shuts down after more restarts than this (3) in `max_seconds`.
        max_seconds: The length of that window (5).
        auto_shutdown: `"never"` (the default), or shut down when `"any_significant"` or
            `"all_significant"` children have exited and are not restarted.
    """

    strategy: Strategy
    auto_shutdown: AutoShutdown


class DynamicSupervisorOptions(_IntensityOptions, total=False):
    """`ChildOptions` for the supervisor itself, its restart limit and its size limit.

    Attributes:
        max_children: The maximum number of children. No limit by default.
        restart_limit: `"per_child"` (the default) applies `max_restarts` to each child, and
            removes a child from `start_child` or `get_or_start` that exceeds it. `"shared"`
            counts all restarts together and then shuts the supervisor down, as Elixir does.
    """

    max_children: int | None
    restart_limit: RestartLimit


def _check_max_children(name: str, value: object) -> object:
    return None if value is None else make_int_validator(0)(name, value)


_INTENSITY_VALIDATORS: dict[str, Validator] = {
    "max_restarts": make_int_validator(0),
    "max_seconds": check_positive_seconds,
}
STATIC_VALIDATORS: dict[str, Validator] = _INTENSITY_VALIDATORS | {
    "strategy": make_choice_validator(Strategy),
    "auto_shutdown": make_choice_validator(AutoShutdown),
}
DYNAMIC_VALIDATORS: dict[str, Validator] = _INTENSITY_VALIDATORS | {
    "max_children": _check_max_children,
    "restart_limit": make_choice_validator(RestartLimit),
}


def read_flags(definition: object, validators: Mapping[str, Validator]) -> SupervisorFlags:
    options = {name: getattr(definition, name) for name in validators}
    return SupervisorFlags(**check_options(options, validators))


def check_significant(spec: ChildSpec[object], auto_shutdown: AutoShutdown) -> None:
    if spec._settings.significant and auto_shutdown == "never":
        raise ValueError(
            f"{format_id(spec.id)} is significant, which requires an ordinary supervisor with "
            "auto_shutdown='any_significant' or 'all_significant'"
        )


def build_child_specs(
    children: object, flags: SupervisorFlags, *, unique_ids: bool
) -> list[ChildSpec[object]]:
    if isinstance(children, ChildSpec | str) or not isinstance(children, Iterable):
        raise TypeError(f"children must be a list of child specs, not {safe_repr(children)}")
    specs = list(map(build_spec, children))
    ids: set[object] = set()
    for spec in specs:
        check_significant(spec, flags.auto_shutdown)
        if unique_ids and spec.id in ids:
            raise ValueError(
                f"two children have the id {format_id(spec.id)}: give each its own id= or name="
            )
        ids.add(spec.id)
    if flags.max_children is not None and len(specs) > flags.max_children:
        raise ValueError(f"there are {len(specs)} children, but max_children={flags.max_children}")
    return specs
