"""Running a tree on a thread of its own, for programs that have no event loop."""

from ._context_managers import open_supervisor
from ._portal import Portal

__all__ = ["Portal", "open_supervisor"]
