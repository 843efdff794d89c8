"""Detects a write to one of the objects that all processes share until they need their own."""

from trio_otp._process.backlog import EMPTY_BACKLOG
from trio_otp._server.loop_state import DEFAULT_LOOP_STATE
from trio_otp._supervisor.child import NO_RESTARTS

SHARED_DEFAULTS = (EMPTY_BACKLOG, DEFAULT_LOOP_STATE, NO_RESTARTS)


def find_modified_defaults():
    """Return the names of the fields that differ from those of a new instance."""
    return [
        f"{type(shared).__name__}.{name}"
        for shared in SHARED_DEFAULTS
        for pristine in [type(shared)()]
        for name in type(shared).__slots__
        if getattr(shared, name) != getattr(pristine, name)
    ]
