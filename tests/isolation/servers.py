"""What the isolated children of the tests run."""

import ctypes
import logging
import os
import resource
import signal
import threading
import time

import trio

import trio_otp as otp


def spin():
    while True:
        pass


def block_in_c():
    ctypes.PyDLL(None).sleep(3600)  # `PyDLL` keeps the GIL.


def block_with_signals_masked():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(3600)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def exit_abruptly():
    os._exit(3)


def raise_error():
    raise ValueError("bad input")


class Worker(otp.GenServer):
    def __init__(self, *args):
        self.args = args
        self.items = []

    @otp.handler
    def run(self, function, *args):
        return function(*args)

    @otp.handler
    async def run_async(self, function, *args):
        return await function(*args)

    @otp.handler(concurrent=True)
    async def run_concurrently(self, function, *args):
        return function(*args)

    @otp.handler(concurrent=True)
    async def run_async_concurrently(self, function, *args):
        return await function(*args)

    @otp.handler(raises=Exception)
    async def attempt(self, function, *args):
        result = function(*args)
        return await result if hasattr(result, "__await__") else result

    @otp.handler
    def echo(self, value):
        return value

    @otp.handler
    def append(self, item):
        self.items.append(item)

    @otp.handler
    def get_items(self):
        return self.items

    @otp.handler
    def stop(self, reason):
        return otp.Reply("stopping", then=otp.Stop(reason))

    def handle_call(self, request, caller):
        return otp.Reply(request)

    def handle_info(self, message):
        self.items.append(message)


class Terminating(Worker):
    """Its argument is called with the reason in `terminate`."""

    async def terminate(self, reason):
        if hasattr(result := self.args[0](reason), "__await__"):
            await result


def notify(address, label, function=None, *args):
    otp.send(address, label)
    return None if function is None else function(*args)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


async def stop_self_and_sleep(address):
    otp.send(address, os.getpid())
    stop_self()
    await trio.sleep_forever()


async def sleep_shielded(seconds):
    with trio.CancelScope(shield=True):
        await trio.sleep(seconds)


async def run_then_clean_up(function, cleanup, address):
    try:
        await function()
    finally:
        if hasattr(result := cleanup(), "__await__"):
            await result
        otp.send(address, "cleaned up")


class OutOfStock(Exception):
    def __init__(self, item, count):
        super().__init__(f"no {item}")
        self.count = count


def raise_out_of_stock():
    raise OutOfStock("tea", 3)


def raise_with_lock():
    raise KeyError(threading.Lock())


async def double_numbers(task_status):
    task_status.started(os.getpid())
    while (request := await otp.receive(tuple)) != ():
        otp.send(request[0], request[1] * 2)


def write_logs():
    logger = logging.getLogger("application")
    logger.debug("hidden")
    thread = threading.Thread(target=logger.info, args=("from %s", "a thread"))
    thread.start()
    thread.join()
    logger.warning("last", extra={"lock": threading.Lock()}, exc_info=ValueError("cause"))
    segfault()


def add_lock(server):
    server.lock = threading.Lock()


async def sleep_and_send(address, message):
    await trio.sleep(0.2)
    otp.send(address, message)


def spin_in_terminate(reason):
    spin()


def raise_system_exit():
    raise SystemExit(2)


def start_endless_thread():
    threading.Thread(target=time.sleep, args=(3600,)).start()
