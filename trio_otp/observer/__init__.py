"""Lets `trio-otp tree` and `trio-otp top` inspect a running application.

Only `top` requires the `observer` extra.
"""

from ._server import open_observer
from ._sockets import ObserverError

__all__ = ["ObserverError", "open_observer"]
