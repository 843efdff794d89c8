"""Seeded faults against three loaded node processes and their replicated broker.

The ordinary run has each kind of fault once. For a long run:

    TRIO_OTP_FAULTS=150 TRIO_OTP_SEED=2 pytest tests/cluster/test_faults.py -s
"""

import contextlib
import itertools
import json
import os
import random
import signal
import time

from tests.helpers.waiting import wait_until_sync

from .harness import KEY_PREFIX, SHARED_KEYS, NodeProcess, ReplicatedBroker
from .load_node import BURST_SIZE, NODES

LEASE = 1


class FaultInjectionRun:
    def __init__(self, servers, directory, stack, seed):
        self.servers = servers
        self.rng = random.Random(seed)
        self.stack = stack
        self.outputs = {name: stack.enter_context((directory / name).open("ab")) for name in NODES}
        self.inputs = {name: stack.enter_context((directory / name).open("rb")) for name in NODES}
        self.partial_lines = dict.fromkeys(NODES, b"")
        self.nodes = {name: self.start_node(name) for name in NODES}
        self.progress_times = {}
        self.burst_count = self.throttle_count = 0
        self.write_periods = {}  # for each fencing token, the times of its first and last writes

    @property
    def broker(self):
        return self.servers.primary

    def start_node(self, name):
        options = {"lease": LEASE, "backlog": 16_384}
        node = NodeProcess(name, self.servers.url, "load_node", self.outputs[name], **options)
        return self.stack.enter_context(node)

    def read_records(self):
        for name in NODES:
            data = self.partial_lines[name] + self.inputs[name].read()
            *lines, self.partial_lines[name] = data.split(b"\n")
            for kind, *fields in map(json.loads, lines):
                assert kind != "violation", f"on {name}: {fields[0]}"
                if kind == "progress":
                    self.progress_times[name, fields[0]] = fields[1]
                    self.burst_count += 1
                elif kind == "throttled":
                    self.throttle_count += 1
                else:
                    token, write_time = fields
                    first_time, _ = self.write_periods.get(token, (write_time, None))
                    self.write_periods[token] = (first_time, write_time)
            assert self.nodes[name].popen.poll() is None, f"{name} has exited"

    def wait_for_recovery(self):
        """Wait until every pair of nodes has completed a new call, and an owner has written."""
        start_time = time.monotonic()

        def has_recovered():
            self.read_records()
            pair_count = sum(last > start_time for last in self.progress_times.values())
            has_owner = any(last > start_time for _, last in self.write_periods.values())
            return pair_count == 6 and has_owner

        wait_until_sync(has_recovered, "every node to rejoin and every caller to make progress")
        periods = [self.write_periods[token] for token in sorted(self.write_periods)]
        for earlier, later in itertools.pairwise(periods):
            assert earlier[1] < later[0], "two owners of a global name wrote at the same time"

    def choose_duration(self):
        """A fault's duration, on either side of the local lease deadline and of the lease."""
        return self.rng.choice([0.3, 0.7, 0.9, 1.3, 1.6]) * LEASE

    # The faults

    def kill_node(self):
        name = self.rng.choice(NODES)
        self.nodes[name].kill()
        self.nodes[name] = self.start_node(name)

    def redeploy_node(self):
        name = self.rng.choice(NODES)
        self.nodes[name].send_signal(signal.SIGTERM)
        assert self.nodes[name].wait_for_exit().returncode == 0
        self.nodes[name] = self.start_node(name)

    def pause_node(self):
        node = self.nodes[self.rng.choice(NODES)]
        node.pause()
        time.sleep(LEASE + self.choose_duration() / 2)
        node.resume()

    def throttle_node(self):
        count = self.throttle_count
        self.nodes[self.rng.choice(NODES)].send_signal(signal.SIGUSR1)
        wait_until_sync(lambda: self.read_records() or self.throttle_count > count, "the throttle")

    def disconnect_clients(self):
        clients = self.broker.execute("CLIENT", "LIST", "TYPE", "normal").decode().splitlines()[:-1]
        for client in self.rng.sample(clients, self.rng.randint(1, len(clients))):
            self.broker.execute("CLIENT", "KILL", "ID", client.split()[0].removeprefix("id="))

    def freeze_broker(self):
        self.broker.process.send_signal(signal.SIGSTOP)
        time.sleep(self.choose_duration())
        self.broker.process.send_signal(signal.SIGCONT)

    def restart_broker(self):
        if self.rng.random() < 0.5:
            self.broker.execute("SAVE")
        self.broker.kill()
        time.sleep(self.choose_duration() / 4)
        self.broker.start()

    def flush_keys(self):
        self.broker.execute("FLUSHALL")

    def evict_key(self):
        inboxes = [self.broker.get_inbox_key(name) for name in NODES]
        keys = [KEY_PREFIX + key for key in SHARED_KEYS]
        self.broker.execute("DEL", self.rng.choice(keys + inboxes))

    def flush_scripts(self):
        self.broker.execute("SCRIPT", "FLUSH")

    def make_broker_busy(self):
        with self.broker.reply_busy():
            time.sleep(self.choose_duration())

    def exhaust_memory(self):
        self.broker.execute("CONFIG", "SET", "maxmemory", 1)
        time.sleep(self.choose_duration())
        self.broker.execute("CONFIG", "SET", "maxmemory", 0)

    def fail_over(self):
        self.servers.restore_replica()
        self.servers.fail_over(kill_primary=True)
        self.servers.restore_replica()


FAULTS = (
    *("kill_node", "redeploy_node", "pause_node", "throttle_node", "disconnect_clients"),
    *("freeze_broker", "restart_broker", "flush_keys", "evict_key", "flush_scripts"),
    *("make_broker_busy", "exhaust_memory", "fail_over"),
)


def test_faults_under_load(tmp_path):
    count = int(os.environ.get("TRIO_OTP_FAULTS", len(FAULTS)))
    seed = int(os.environ.get("TRIO_OTP_SEED", "1"))
    with ReplicatedBroker(tmp_path) as servers:
        with contextlib.ExitStack() as stack:
            run = FaultInjectionRun(servers, tmp_path, stack, seed)
            faults = [FAULTS[index % len(FAULTS)] for index in range(count)]
            run.rng.shuffle(faults)
            run.wait_for_recovery()
            for fault in faults:
                print(fault, end=" ", flush=True)
                getattr(run, fault)()
                run.wait_for_recovery()
        message_count = run.burst_count * BURST_SIZE
        print(f"\n{count} faults, {message_count:,} messages, {len(run.write_periods)} owners")
        wait_until_sync(lambda: run.broker.execute("DBSIZE") == 0, "the keys to expire")
