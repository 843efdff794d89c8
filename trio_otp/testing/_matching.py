"""Matches messages, exit reasons and paths against what a test expects."""

from __future__ import annotations

from .._util.formatting import format_id, safe_repr


def matches_value(expected: object, value: object) -> bool:
    """`expected` is a class, a tuple of classes, a predicate, or a value to equal."""
    classes = expected if isinstance(expected, tuple) else (expected,)
    if classes and all(isinstance(cls, type) for cls in classes):
        return isinstance(value, classes)
    return bool(expected(value) if callable(expected) else expected == value)


def matches_path(path_suffix: str | None, path: str) -> bool:
    """Whether `path_suffix` is `path` or its last components. `None` matches every path."""
    return path_suffix is None or f"/{path}".endswith(f"/{path_suffix}")


def validate_path(path: object) -> None:
    if not isinstance(path, str | None):
        raise TypeError(f"path must be a str such as 'workers/mailer', not {safe_repr(path)}")


def format_expected(expected: object, path: str | None = None) -> str:
    text = format_id(expected) if callable(expected) else safe_repr(expected)
    return text if path is None else f"{text} at {path}"
