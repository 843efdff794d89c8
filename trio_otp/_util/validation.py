"""Validators for option values, so that an invalid one raises on the line that passed it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import UnionType
from typing import Any, TypeAlias, TypeVar, get_args

from .formatting import safe_repr

T = TypeVar("T")
# Takes an option's name and value, and returns the value to store.
Validator: TypeAlias = Callable[[str, object], object]


def check_seconds(name: str, value: object) -> float:
    """Return `value` if it is a duration: zero or more seconds, or `math.inf`."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be seconds, or math.inf for no limit, not {safe_repr(value)}")
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more seconds, not {value!r}")
    return value


def check_positive_seconds(name: str, value: object) -> float:
    if not (seconds := check_seconds(name, value)):
        raise ValueError(f"{name} must be more than 0 seconds, not {value!r}")
    return seconds


def check_hashable(name: str, value: object) -> object:
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{name} must be hashable, not {safe_repr(value)}") from None
    return value


def make_choice_validator(literal: object) -> Validator:
    choices = get_args(literal)

    def check_choice(name: str, value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(
                f"{name} must be one of {', '.join(map(repr, choices))}, not {safe_repr(value)}"
            )
        return value

    return check_choice


def make_int_validator(minimum: int) -> Validator:
    def check_int(name: str, value: object) -> object:
        if isinstance(value, bool) or not isinstance(value, int):
            raise TypeError(f"{name} must be an int, not {safe_repr(value)}")
        if value < minimum:
            raise ValueError(f"{name} must be {minimum} or more, not {value}")
        return value

    return check_int


def make_type_validator(types: type | UnionType, expected: str) -> Validator:
    def check_type(name: str, value: object) -> object:
        if not isinstance(value, types):
            raise TypeError(f"{name} must be {expected}, not {safe_repr(value)}")
        return value

    return check_type


def make_list_validator(check_item: Validator) -> Validator:
    def check_list(name: str, values: object) -> object:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list, not {safe_repr(values)}")
        return tuple(check_item(f"each item of {name}", value) for value in values)

    return check_list


def check_options(
    options: Mapping[str, object], validators: Mapping[str, Validator]
) -> dict[str, Any]:
    checked_options = {}
    for name, value in options.items():
        if name not in validators:
            raise TypeError(
                f"unknown option {name!r}; the valid options are {', '.join(sorted(validators))}; "
                "to pass a keyword argument to the target, use functools.partial"
            )
        checked_options[name] = validators[name](name, value)
    return checked_options


def pop_options(options: dict[str, T], names: Iterable[str]) -> dict[str, T]:
    """Remove those of `names` that are in `options`, and return them with their values."""
    return {name: options.pop(name) for name in names if name in options}
