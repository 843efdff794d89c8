"""Kills a pool's workers under load, and accounts for every request."""

import collections
import os
import random
import signal
from math import inf

import pytest
import trio

import trio_otp as otp
from trio_otp.isolation import isolated

from ..helpers.scheduling import run_seeded

POOL_SIZE = 3


class Worker(otp.GenServer):
    """Appends to a file, so that the record survives a kill of its OS process."""

    def __init__(self, log_path):
        self.log_path = log_path

    def write_record(self, stage, request_id):
        with open(self.log_path, "a") as file:
            file.write(f"{stage} {request_id}\n")

    @otp.handler
    async def run_request(self, request_id, seconds, crashes):
        self.write_record("begun", request_id)
        if seconds:
            await trio.sleep(seconds)
        if crashes:
            self.write_record("crashed", request_id)
            raise ValueError(request_id)
        self.write_record("finished", request_id)
        return request_id

    @otp.handler
    def get_os_pid(self):
        return os.getpid(), otp.self_pid()


workers = Worker.ref("workers")


class KillRun:
    def __init__(self, seed, log_path, is_isolated):
        self.rng = random.Random(seed)
        self.log_path = log_path
        self.is_isolated = is_isolated
        self.request_count = self.kill_count = self.drop_count = 0
        self.replied_ids, self.failed_ids, self.unawaited_ids = set(), set(), set()
        self.is_done = False

    async def run_client(self):
        rng = self.rng
        while not self.is_done:
            request_id = self.request_count = self.request_count + 1
            crashes = rng.random() < 0.02 and not self.is_isolated
            args = (request_id, rng.choice([0, 0.001, 0.01]), crashes)
            if rng.random() < 0.3:
                self.unawaited_ids.add(request_id)
                await workers.cast_wait(Worker.run_request, *args)
                continue
            try:
                assert await workers.call(Worker.run_request, *args, timeout=inf) == request_id
                self.replied_ids.add(request_id)
            except otp.ProcessExited as error:
                assert error.begun
                self.failed_ids.add(request_id)

    async def kill_workers(self, kill_count):
        for _ in range(kill_count):
            await trio.sleep(self.rng.uniform(0, 0.05))
            # A worker that has replied has started, and has begun a request.
            os_pid, pid = await self.find_worker()
            await trio.sleep(self.rng.choice([0, 0.001, 0.02]))
            if not pid.alive:
                continue
            self.kill_count += 1
            if self.is_isolated and self.rng.random() < 0.5:
                os.kill(os_pid, signal.SIGKILL)
            else:
                otp.send_exit(pid, otp.KILL)
            await pid.wait()
        self.is_done = True

    async def find_worker(self):
        return await workers.call(Worker.get_os_pid, timeout=inf)

    def record_event(self, event):
        if isinstance(event, otp.events.MessagesDropped):
            assert event.cause == "exited"
            self.drop_count += event.count

    async def run(self, kill_count):
        spec = otp.child(Worker, str(self.log_path), shutdown=60)
        spec = isolated(spec) if self.is_isolated else spec
        pool = otp.pool(spec, size=POOL_SIZE, name="workers", mailbox_size=4)
        events = []
        with otp.events.subscribe(events.append):
            async with otp.open_supervisor([pool], max_restarts=0), trio.open_nursery() as nursery:
                for _ in range(10):
                    nursery.start_soon(self.run_client)
                await self.kill_workers(kill_count)
        for event in events:
            self.record_event(event)

    def check_requests(self):
        ids = collections.defaultdict(list)
        for stage, request_id in map(str.split, self.log_path.read_text().splitlines()):
            ids[stage].append(int(request_id))
        begun, finished, crashed = set(ids["begun"]), set(ids["finished"]), set(ids["crashed"])
        assert len(begun) == len(ids["begun"]), "a request ran twice"
        assert self.replied_ids <= finished
        all_ids = self.replied_ids | self.failed_ids | self.unawaited_ids
        assert all_ids == set(range(1, self.request_count + 1))
        interrupted_casts = self.unawaited_ids - finished - crashed
        # Each kill ends at most the one request that its worker was running.
        interrupted = (self.failed_ids - crashed) | interrupted_casts
        assert 0 < len(interrupted) <= self.kill_count
        if not self.is_isolated:  # SIGKILL can come between any two lines of the handler.
            assert begun == all_ids
            assert not self.failed_ids & finished
            assert self.drop_count == len(interrupted_casts)
        assert self.drop_count <= self.kill_count


@pytest.mark.parametrize("seed", range(10))
def test_local_worker_kills_fail_only_running_requests(seed, tmp_path):
    kill_run = KillRun(seed, tmp_path / "log", is_isolated=False)
    run_seeded(kill_run.run, seed, 30)
    kill_run.check_requests()


@pytest.mark.parametrize("seed", range(2))
def test_isolated_worker_kills_fail_only_running_requests(seed, tmp_path):
    kill_run = KillRun(seed, tmp_path / "log", is_isolated=True)
    trio.run(kill_run.run, 12)
    kill_run.check_requests()
