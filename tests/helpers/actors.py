"""Small servers and tasks that many tests use."""

import trio

import trio_otp as otp


class Counter(otp.GenServer):
    def __init__(self, value=0):
        self.value = value

    @otp.handler
    def get_value(self):
        return self.value

    @otp.handler
    async def increment(self, amount=1):
        self.value += amount
        return self.value

    @otp.handler
    def crash(self):
        raise RuntimeError("boom")

    @otp.handler
    def stop_self(self, reason=otp.NORMAL):
        return otp.Stop(reason)

    @otp.handler
    async def sleep(self, seconds):
        await trio.sleep(seconds)
        return "slept"

    @otp.handler
    async def run_function(self, function, *args):
        return await function(*args)


class RecordingServer(Counter):
    """Appends `+label` to `log` at the end of `init`, and `-label` at the end of `terminate`."""

    def __init__(self, log, label, start_seconds=0, stop_seconds=0):
        super().__init__()
        self.log, self.label = log, label
        self.start_seconds, self.stop_seconds = start_seconds, stop_seconds

    async def init(self):
        await trio.sleep(self.start_seconds)
        self.log.append(f"+{self.label}")

    async def terminate(self, reason):
        await trio.sleep(self.stop_seconds)
        self.log.append(f"-{self.label}")


def make_recording_spec(log, label, start_seconds=0, stop_seconds=0, **options):
    """Return the spec of a `RecordingServer` that is registered under the name `label`."""
    return otp.child(
        RecordingServer, log, label, start_seconds, stop_seconds, name=label, **options
    )


class FlakyServer(Counter):
    """`init` takes `connect_seconds`, then raises `ConnectionError` if `is_down()` is true."""

    def __init__(self, is_down, attempt_times=None, connect_seconds=0):
        super().__init__()
        self.is_down, self.attempt_times = is_down, attempt_times
        self.connect_seconds = connect_seconds

    async def init(self):
        if self.attempt_times is not None:
            self.attempt_times.append(trio.current_time())
        await trio.sleep(self.connect_seconds)
        if self.is_down():
            raise ConnectionError("down")


async def wait_forever():
    await trio.sleep_forever()


async def raise_error(error=None, delay=0):
    await trio.sleep(delay)
    raise error or RuntimeError("boom")


async def capture_result(awaitable):
    """Return the result of `awaitable`, or the `Exception` that it raises."""
    try:
        return await awaitable
    except Exception as error:
        return error


class BackgroundCall:
    """Runs `function` in `nursery`, and stores its result or exception and its end time."""

    def __init__(self, nursery, function, *args, **kwargs):
        self.result = "pending"

        async def run_and_store():
            self.result = await capture_result(function(*args, **kwargs))
            self.end_time = trio.current_time()

        nursery.start_soon(run_and_store)


def get_statuses(supervisor):
    return {child.id: child.status for child in supervisor.which_children()}
