"""One connection to the broker, used by one task at a time. hiredis encodes and parses RESP.

A command is repeated only after a reply that proves that it did not run, because repeating any
other could write a frame twice.
"""

from __future__ import annotations

import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Final, TypeAlias

import hiredis
import trio

from .._util.formatting import format_id, safe_repr
from ._url import ConnectionOptions, Host

Argument: TypeAlias = bytes | str | int
_SocketWait: TypeAlias = Callable[[socket.socket], Awaitable[None]]

_WOULD_BLOCK_ERRORS: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_READ_SIZE: Final = 1 << 16
_MAX_BYTES_PER_TURN: Final = 4 << 20
_SMALL_REPLY_BYTES: Final = 4 << 10  # After a shorter read, a second one would find nothing.
_TRANSIENT_ERROR_CODES: Final = ("BUSY", "LOADING")
_RETRY_SECONDS: Final = 0.02
_INCOMPLETE: Final = object()
_NOT_RESP: Final = "it does not speak the Redis protocol"


class BrokerError(Exception):
    """The broker cannot be used. The message says why, and never contains the password."""


class ReplyError(BrokerError):
    """An error reply. `code` is its first word."""

    def __init__(self, reply: str) -> None:
        self.code = reply.partition(" ")[0]
        super().__init__(_describe_error_reply(self.code, reply))


BROKER_ERRORS: Final = (BrokerError, OSError)


class Connection:
    """It is unusable after a cancellation, and after any error other than a `ReplyError`.

    It uses a non-blocking socket directly. A trio stream yields at each write and each TLS record,
    so a single call would take a fifth longer, and a busy node would read a few kilobytes per turn.
    """

    def __init__(self, connected_socket: socket.socket, socket_timeout: float | None) -> None:
        self.bytes_read = 0
        self._socket = connected_socket
        self._socket_timeout = socket_timeout
        self._parser = hiredis.Reader(notEnoughData=_INCOMPLETE)

    async def execute(self, *command: Argument, block_seconds: float = 0) -> Any:
        """Return the reply. `block_seconds` is how long the command may block in the broker."""
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            unsent = memoryview(hiredis.pack_command(command))  # type: ignore[arg-type]
            while unsent:
                try:
                    unsent = unsent[self._socket.send(unsent) :]
                except _WOULD_BLOCK_ERRORS as error:
                    await self._wait_until_ready(_select_wait(error), 0)
            reply = _INCOMPLETE
            while reply is _INCOMPLETE:
                await self._wait_until_ready(trio.lowlevel.wait_readable, block_seconds)
                self._read_available()
                reply = self._parse_reply()
            if type(reply) is not hiredis.ReplyError:
                return reply
            if (reply_error := ReplyError(str(reply))).code not in _TRANSIENT_ERROR_CODES:
                raise reply_error
            await trio.sleep(_RETRY_SECONDS)

    def _wait_until_ready(self, wait: _SocketWait, extra_seconds: float) -> Awaitable[None]:
        if self._socket_timeout is None:
            return wait(self._socket)  # A cancel scope for every command would slow each call.
        return self._wait_with_timeout(wait, self._socket_timeout, extra_seconds)

    async def _wait_with_timeout(
        self, wait: _SocketWait, socket_timeout: float, extra_seconds: float
    ) -> None:
        with trio.move_on_after(socket_timeout + extra_seconds):
            await wait(self._socket)
            return
        raise BrokerError(f"it did not respond within socket_timeout={socket_timeout:g} s")

    def _parse_reply(self) -> object:
        try:
            return self._parser.gets()
        except (hiredis.ProtocolError, TypeError, ValueError, MemoryError):
            raise BrokerError(_NOT_RESP) from None

    def _read_available(self) -> None:
        start = self.bytes_read
        while self.bytes_read - start < _MAX_BYTES_PER_TURN:
            try:
                data = self._socket.recv(_READ_SIZE)
            except _WOULD_BLOCK_ERRORS:
                return
            if not data:
                if self.bytes_read == start:
                    raise ConnectionResetError
                return  # The reply comes first. The next command meets the end of the stream.
            self._parser.feed(data)
            self.bytes_read += len(data)
            # TLS may buffer bytes for which the socket is no longer readable.
            if len(data) < _SMALL_REPLY_BYTES and type(self._socket) is socket.socket:
                return


def _select_wait(error: OSError) -> _SocketWait:
    if isinstance(error, ssl.SSLWantReadError):
        return trio.lowlevel.wait_readable
    return trio.lowlevel.wait_writable


async def _connect_socket(host: Host, options: ConnectionOptions) -> socket.socket:
    try:
        if host.port is None:
            stream = await trio.open_unix_socket(host.name)
        else:
            stream = await trio.open_tcp_stream(host.name, host.port)
        with stream.socket as original:
            original.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, options.socket_keepalive)
            plain = socket.fromfd(original.fileno(), original.family, original.type)
        plain.setblocking(False)
        if options.tls is None:
            return plain
        with plain:  # The wrapper takes over the descriptor, unless it fails.
            return options.tls.wrap_socket(
                plain, server_hostname=host.name, do_handshake_on_connect=False
            )
    except ValueError as error:
        raise BrokerError(f"the address is invalid: {safe_repr(error)}") from None


@contextlib.asynccontextmanager
async def open_connection(host: Host, options: ConnectionOptions) -> AsyncIterator[Connection]:
    """Connect, authenticate and select the database."""
    with await _connect_socket(host, options) as connected_socket:
        try:
            while isinstance(connected_socket, ssl.SSLSocket):
                try:
                    connected_socket.do_handshake()  # It verifies the certificate and host name.
                    break
                except _WOULD_BLOCK_ERRORS as error:
                    await _select_wait(error)(connected_socket)
            connection = Connection(connected_socket, options.socket_timeout)
            if not isinstance(await connection.execute(*_make_hello_command(options)), dict | list):
                raise BrokerError(_NOT_RESP)
            if options.db:
                await connection.execute("SELECT", options.db)
            yield connection
        finally:
            trio.lowlevel.notify_closing(connected_socket)


def _make_hello_command(options: ConnectionOptions) -> list[Argument]:
    command: list[Argument] = ["HELLO", options.protocol]
    if options.username or options.password:
        # Credentials that come from the environment need not be valid UTF-8.
        credentials = ("AUTH", options.username or "default", options.password or "")
        command += (word.encode(errors="surrogateescape") for word in credentials)
    if options.client_name:
        command += ("SETNAME", options.client_name)
    return command


def _describe_error_reply(code: str, reply: str) -> str:
    if code == "WRONGPASS":
        return "it refused the user name or the password"
    if code == "NOAUTH":
        return "it requires a password: give one in the URL, as in redis://user:password@host"
    if code == "NOPERM":
        return f"its ACL forbids what a node needs: {format_id(reply)}"
    if code == "READONLY":
        return "it is a read-only replica"
    if reply.lower().startswith("err unknown command"):
        # The reply quotes the arguments, and those of HELLO are the credentials.
        return "it lacks a command that is needed: use Valkey, or Redis 7 or later"
    return format_id(reply)


def format_broker_error(error: BaseException) -> str:
    if isinstance(error, BrokerError):
        return str(error)
    for _ in range(10):  # trio nests the errors of its connection attempts.
        inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
        if inner is None or isinstance(error, ssl.SSLError):
            break
        error = inner
    if isinstance(
        error, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError | ssl.SSLZeroReturnError
    ):
        return "the connection was closed"
    return safe_repr(error)
