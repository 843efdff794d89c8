"""The path and permissions of the observer's socket."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._process.errors import OtpError


class ObserverError(OtpError):
    """The observer's socket could not be opened, or a client's request to it failed."""


def _get_default_directory() -> Path:
    # Not XDG_RUNTIME_DIR, which often differs between a service and a login shell.
    return Path(tempfile.gettempdir(), f"trio-otp-{os.geteuid()}")


def _check_private(directory: Path) -> None:
    # Another user may have created this name in the shared temporary directory.
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise ObserverError(f"{directory} must be a directory that only this user can open")


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(os.fspath(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except BlockingIOError:
            pass  # Its backlog is full.
    return True


def find_socket() -> Path:
    """Return the only listening socket in this user's default directory."""
    directory = _get_default_directory()
    paths = []
    if directory.exists():
        _check_private(directory)
        paths = sorted(filter(_is_listening, directory.glob("*.sock")))
    if not paths:
        raise ObserverError(
            f"no application is listening in {directory}: "
            "start one with --observe, or pass the path of its socket"
        )
    if len(paths) > 1:
        raise ObserverError(
            f"several applications are listening, so pass one of: {' '.join(map(str, paths))}"
        )
    return paths[0]


@contextlib.contextmanager
def open_listener(
    requested_path: str | os.PathLike[str] | None,
) -> Iterator[tuple[socket.socket, Path]]:
    """Listen on a socket that only this user can open, and remove its file on exit."""
    # Absolute, as the application may change its directory before the file is removed.
    path = (
        _get_default_directory() / f"{os.getpid()}.sock"
        if requested_path is None
        else Path(requested_path)
    ).absolute()
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as stack:
        try:
            if requested_path is None:
                path.parent.mkdir(mode=0o700, exist_ok=True)
                _check_private(path.parent)
            _remove_stale_socket(path)
            listener.bind(os.fspath(path))
            stack.callback(_remove_own_socket, path, path.lstat())
            # No client can connect before `listen`, so this has no race and needs no umask.
            path.chmod(0o600)
            listener.listen()
        except OSError as error:
            cause = error.strerror or error
            raise ObserverError(f"the observer cannot listen at {path}: {cause}") from error
        yield listener, path


def _remove_stale_socket(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ObserverError(f"the observer cannot listen at {path}: it exists and is not a socket")
    if _is_listening(path):
        raise ObserverError(
            f"the observer cannot listen at {path}: another process is listening on it"
        )
    path.unlink()


def _remove_own_socket(path: Path, created_stat: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        if os.path.samestat(path.lstat(), created_stat):
            path.unlink()
