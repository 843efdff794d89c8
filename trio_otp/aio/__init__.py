"""Hosting a tree on an asyncio event loop, whose tasks then use refs as trio tasks do."""

from ._application import lifespan, run
from ._context_managers import open_supervisor
from ._host import run_trio
from ._run_asyncio import run_asyncio

__all__ = ["lifespan", "open_supervisor", "run", "run_asyncio", "run_trio"]
