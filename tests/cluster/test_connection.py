"""Every way in which a connection to the broker can end, with and without TLS."""

import contextlib
import select
import signal
import socket
import ssl
import threading

import pytest
import trio
import trio.testing
import trustme

from tests.helpers.waiting import TIMEOUT_SECONDS, wait_until_sync
from trio_otp.cluster._connection import BROKER_ERRORS, format_broker_error, open_connection
from trio_otp.cluster._url import parse_url

REPLY = b"$5\r\nhello\r\n"


def end_connection(connection, ending):
    if ending == "shutdown" and isinstance(connection, ssl.SSLSocket):
        connection.setblocking(False)
        # It sends close_notify, and then fails to read the client's: that has not been sent, or
        # the client's next command comes first.
        with contextlib.suppress(ssl.SSLError):
            connection.unwrap()
    elif ending == "shutdown":
        connection.shutdown(socket.SHUT_WR)
    connection.close()


@pytest.mark.parametrize("use_tls", [False, True], ids=["tcp", "tls"])
@pytest.mark.parametrize("ending", ["close", "shutdown", "reset"])
@pytest.mark.parametrize("reply", [b"", REPLY[:6], REPLY], ids=["none", "partial", "complete"])
async def test_end_of_connection_raises_after_any_complete_reply(use_tls, ending, reply):
    authority, server_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server_context)
    client_context = ssl.create_default_context()
    authority.configure_trust(client_context)

    def serve():
        connection, _ = listener.accept()
        if use_tls:
            connection = server_context.wrap_socket(connection, server_side=True)
        connection.recv(1000)
        connection.sendall(b"%0\r\n")
        if ending == "reset":  # Closing a socket that has unread data sends RST.
            select.select([connection], [], [], TIMEOUT_SECONDS)
        else:
            connection.recv(1000)
        connection.sendall(reply)
        end_connection(connection, ending)

    async def block_until_closed():
        # The reply and the end of the stream must both be there when the client reads.
        await trio.testing.wait_all_tasks_blocked()
        thread.join(TIMEOUT_SECONDS)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        url = f"{'rediss' if use_tls else 'redis'}://127.0.0.1:{listener.getsockname()[1]}"
        address, replies = parse_url(url, client_context if use_tls else None), []
        async with open_connection(address.hosts[0], address.connection) as connection:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(block_until_closed)
                with pytest.raises(BROKER_ERRORS) as raised:
                    for _ in range(2):
                        replies.append(await connection.execute("GET", "key"))
            assert format_broker_error(raised.value) == "the connection was closed"
    if ending != "reset":  # A reset may discard data that has not been read.
        assert replies == ([b"hello"] if reply == REPLY else [])


@pytest.mark.parametrize("use_tls", [False, True], ids=["tcp", "tls"])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, "client kill"])
async def test_broker_ends_connection_after_unread_reply(tls_broker, use_tls, ending):
    async def end_after_reply():
        await trio.testing.wait_all_tasks_blocked()
        wait_until_sync(lambda: tls_broker.get_info("clients")["blocked_clients"] == "1")
        tls_broker.execute("RPUSH", "queue", "item")
        tls_broker.execute("PING")
        if ending == "client kill":
            tls_broker.disconnect_clients()
        else:
            tls_broker.process.send_signal(ending)
            tls_broker.process.wait()

    address = parse_url(tls_broker.tls_url if use_tls else tls_broker.url)
    async with open_connection(address.hosts[0], address.connection) as connection:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(end_after_reply)
            assert await connection.execute("BLPOP", "queue", 0) == [b"queue", b"item"]
        with pytest.raises(OSError) as raised:
            await connection.execute("PING")
    assert format_broker_error(raised.value) == "the connection was closed"
