"""A TCP echo service with a process per connection.

Run `python examples/echo.py [port]`, and connect with `nc 127.0.0.1 8000`. The line `crash` crashes
your connection and no other. Ctrl-C or SIGTERM stops the service in order.
"""

import contextlib
import sys
from functools import partial
from signal import SIGINT, SIGTERM

import trio

import trio_otp as otp


async def echo_data(stream: trio.SocketStream) -> None:
    try:
        async for data in stream:
            if data.strip() == b"crash":
                raise RuntimeError("the client asked for a crash")
            await stream.send_all(data)
    except trio.BrokenResourceError:
        pass  # A client disconnect is not a crash.
    except trio.Cancelled:
        with otp.cleanup_scope(), contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(b"goodbye\n")
        raise


async def main(port: int) -> None:
    async with otp.open_supervisor(max_restarts=10) as sup:
        serve = partial(
            trio.serve_tcp, echo_data, port, host="127.0.0.1", handler_nursery=sup.temporary
        )
        listeners = await sup.start(serve)
        print("listening on port", listeners[0].socket.getsockname()[1], flush=True)
        await sup.wait(signals=[SIGINT, SIGTERM])
    print("stopped")


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]) if len(sys.argv) > 1 else 8000)
