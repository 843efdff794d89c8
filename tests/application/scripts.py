"""Source code shared by the tests that run an application in a subprocess."""

import textwrap

from ..helpers.subprocesses import start_python

PRELUDE = """
import contextlib, math, os, signal, sys, time
import trio
import trio_otp as otp

class PrintingServer(otp.GenServer):
    def __init__(self, label, start_seconds=0, stop_seconds=0):
        self.label, self.start_seconds, self.stop_seconds = label, start_seconds, stop_seconds

    async def init(self):
        print("starting", self.label)
        await trio.sleep(self.start_seconds)

    async def terminate(self, reason):
        print("stopping", self.label)
        await trio.sleep(self.stop_seconds)
        print("stopped", self.label)

def make_spec(label, start_seconds=0, stop_seconds=0, **options):
    return otp.child(PrintingServer, label, start_seconds, stop_seconds, id=label, **options)

async def print_ready():
    print("ready")
    await trio.sleep_forever()
"""


def start_application(source, **options):
    """Run `source` after `PRELUDE` in a new interpreter."""
    return start_python("-c", PRELUDE + textwrap.dedent(source), **options)


def run_application(source, **options):
    with start_application(source, **options) as application:
        return application.wait_for_exit()


def stop_application(source):
    """Send SIGTERM after the application prints "ready", and return its `ProcessResult`."""
    with start_application(source) as application:
        application.wait_for_line("ready")
        application.send_signal()
        return application.wait_for_exit()
