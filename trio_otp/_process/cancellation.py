"""Recognizing trio's cancellations, and the errors that they mask."""

from __future__ import annotations

import trio

from .reasons import is_failure


def is_cancellation(error: BaseException) -> bool:
    """Whether `error` is a `trio.Cancelled`, or a group that contains nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)


def find_masked_error(cancellation: BaseException) -> BaseException | None:
    """Return the error that was propagating when `cancellation` was raised, if any.

    Each cancelled `__aexit__` or `finally` block adds one more `Cancelled` to the chain.
    """
    if cancellation.__context__ is None and isinstance(cancellation, trio.Cancelled):
        return None
    visited_ids = set()
    pending = [cancellation]
    while pending:
        error = pending.pop()
        if id(error) in visited_ids:
            continue
        visited_ids.add(id(error))
        if is_failure(error):
            return error
        if error.__context__ is not None:
            pending.append(error.__context__)
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
    return None
