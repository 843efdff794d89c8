"""Servers shared by the tests of `trio_otp.testing`."""

import trio
import trio.testing

import trio_otp as otp


class Divider(otp.GenServer):
    @otp.handler
    def divide(self, by):
        return 12 // by

    @otp.handler
    def exit(self, reason):
        raise otp.Exit(reason)


class ScriptedStartServer(Divider):
    """Each start takes the next step of a script: an exception to raise, or seconds to sleep."""

    def __init__(self, script):
        self.script = script

    async def init(self):
        step = self.script.pop(0) if self.script else 0
        if isinstance(step, Exception):
            raise step
        await trio.sleep(step)


def open_tree(*children, **options):
    return otp.open_supervisor(children, **{"max_restarts": 100, **options})
