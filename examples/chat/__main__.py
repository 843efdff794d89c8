import argparse

import trio_otp as otp

from .web import build_tree, open_listener

parser = argparse.ArgumentParser(prog="python -m examples.chat", description="A websocket chat.")
parser.add_argument("--port", type=int, default=8000, help="0 selects a free port (default: 8000)")
parser.add_argument(
    "--stall-timeout",
    type=int,
    choices=range(1, 16),  # Less than the web server's shutdown timeout.
    default=10,
    metavar="1..15",
    help="seconds until a client that reads no data is disconnected (default: 10)",
)
options = parser.parse_args()

try:
    listener = open_listener(options.port, options.stall_timeout)
except (OSError, OverflowError) as error:
    parser.error(f"cannot listen on port {options.port}: {error}")
with listener:
    otp.run(build_tree(listener))
