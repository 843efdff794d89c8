"""Plays a scenario through the public API, as record.exs plays it on Elixir."""

import logging
import math
from collections import Counter, defaultdict

import trio

import trio_otp as otp

from .scripted import BareServer, ScriptedServer, current_runner
from .terms import CodeChangeError, decode_reason, encode, to_seconds

SUPERVISOR_OPTIONS = ("strategy", "max_restarts", "max_seconds", "auto_shutdown", "max_children")
NO_TIMEOUT = {"timeout": math.inf}


class ScenarioRunner(logging.Handler):
    """Runs one scenario and collects one record per step.

    With `queue_which_children`, the `which_children` action goes through the supervisor's mailbox,
    as it does in Elixir. trio_otp's own `which_children` returns immediately.
    """

    def __init__(self, scenario, queue_which_children=False, server_options=None):
        super().__init__(logging.ERROR)
        self.server_options = server_options or {}
        self.queue_which_children = queue_which_children
        self.scenario = scenario
        self.supervisor_nodes = {}
        self.instance_counts = Counter()
        self.processes = {}  # pid: (process id, node)
        self.newest_pids = {}
        self.started_pids = set()
        self.exit_reasons = {}
        self.callers = {}
        self.timers = {}
        self.monitors = defaultdict(list)
        self.monitored_names = {}
        self.events = []
        self.results = {}
        self.tree_states = {}
        self.records = []

    async def run(self):
        current_runner.set(self)
        logging.getLogger("trio_otp").addHandler(self)
        steps = [{"setup": self.scenario["setup"]}, *self.scenario["steps"]]
        try:
            with otp.events.subscribe(self.on_event):
                async with trio.open_nursery() as nursery:
                    for index, step in enumerate(steps):
                        nursery.start_soon(self.run_client, index, step)
                        await self.wait_for_step(to_seconds(step.get("wait", 1000)))
                        self.records.append(self.make_record(index))
                    for pid in self.processes:
                        otp.send_exit(pid, otp.KILL)
                    nursery.cancel_scope.cancel()
        finally:
            logging.getLogger("trio_otp").removeHandler(self)

    async def wait_for_step(self, seconds):
        await trio.sleep(seconds)

    async def run_client(self, index, step):
        async with otp.open_mailbox(trap_exit=True):
            if "setup" in step:
                result = [await self.run_action(action) for action in step["setup"]]
            else:
                result = await self.run_action(step["do"]) if "do" in step else None
            self.results[index] = result
            await trio.sleep_forever()

    # Recording

    def register_process(self, pid, node):
        label = node["id"]
        self.instance_counts[label] += 1
        self.processes[pid] = (f"{label}.{self.instance_counts[label]}", node)
        self.newest_pids[label] = pid
        return self.instance_counts[label]

    def record_event(self, pid, *event):
        self.events.append([pid, *event])

    def on_event(self, event):
        match event:
            case otp.events.ProcessStarted(pid, path):
                self.started_pids.add(pid)
                node = self.supervisor_nodes.get(path.rpartition("/")[2])
                if node is not None and pid not in self.processes:
                    self.register_process(pid, node)
                    self.record_event(pid, "started")
            case otp.events.ProcessEnded(pid, _, reason) if pid in self.processes:
                self.exit_reasons[pid] = reason
                self.record_event(pid, "exit", reason)

    def emit(self, record):
        if self.scenario.get("logs"):
            self.record_event(otp.self_pid(), "logged")

    def encode(self, value):
        return encode(value, lambda pid: self.processes.get(pid, ("client",))[0])

    def make_record(self, index):
        results, self.results = self.results, {}
        events, self.events = self.events, []
        tree_states = {
            label: (pid, self.get_tree_state(pid))
            for label, pid in self.newest_pids.items()
            if "kind" in self.processes[pid][1]
        }
        changed = {
            label: state[1]
            for label, state in tree_states.items()
            if self.tree_states.get(label) != state
        }
        self.tree_states = tree_states
        return {
            "result": self.encode(results.pop(index, "pending")),
            "late": {str(step): self.encode(result) for step, result in results.items()},
            "events": self.encode(events),
            "tree": changed,
        }

    def is_dynamic(self, pid):
        return pid in self.processes and self.processes[pid][1].get("kind") == "dynamic"

    def get_supervisor_ref(self, address):
        dynamic = self.is_dynamic(otp.whereis(address) or address)
        return (otp.DynamicSupervisor if dynamic else otp.Supervisor).ref(address)

    def is_busy(self, pid):
        children = self.get_supervisor_ref(pid).which_children()
        return any(child.status in ("starting", "stopping") for child in children)

    def get_tree_state(self, pid):
        if not pid.alive:
            return ["exit", self.encode(self.exit_reasons[pid])]
        if self.is_busy(pid):
            return "busy"
        count = self.get_supervisor_ref(pid).count_children()
        return {
            "children": self.get_child_rows(pid),
            "count": [count.specs, count.active, count.supervisors, count.workers],
        }

    def get_child_rows(self, pid):
        rows = [
            [
                child.id,
                self.encode(child.pid) or child.status.replace("waiting", "stopped"),
                child.type,
            ]
            for child in self.get_supervisor_ref(pid).which_children()
        ]
        if self.is_dynamic(pid):
            rows.sort(key=lambda row: (row[0], len(row[1]), row[1]))
        return rows

    # Actions

    def make_spec(self, node):
        options = {
            key: node[key] for key in ("id", "name", "restart", "significant") if key in node
        }
        if "shutdown" in node:
            options["shutdown"] = to_seconds(node["shutdown"])
        if "timeout" in node:
            options["start_timeout"] = to_seconds(node["timeout"])
        if "kind" not in node:
            options |= self.server_options
            return otp.child(BareServer if node.get("bare") else ScriptedServer, node, **options)
        self.supervisor_nodes[node["id"]] = node
        options |= {key: node[key] for key in SUPERVISOR_OPTIONS if key in node}
        if node["kind"] == "dynamic":
            return otp.dynamic_supervisor(restart_limit="shared", **options)
        return otp.supervisor([self.make_spec(child) for child in node["children"]], **options)

    def resolve_target(self, target):
        if target == "self":
            return otp.self_pid()
        return target if target.startswith("@") else self.newest_pids.get(target)

    async def run_action(self, action):
        try:
            return await self.dispatch_action(action)
        except otp.ProcessExited as exited:
            return ["exit", exited.reason]
        except otp.NoProcess:
            return {"send": ["error", "badarg"], "link": ["error", "noproc"]}.get(
                action[0], ["exit", "noproc"]
            )
        except otp.CallTimeout:
            return ["exit", "timeout"]
        except otp.Deadlock:
            return ["exit", "calling_self"]
        except otp.ChildError as child_error:
            return ["error", child_error.problem]
        except otp.AlreadyStarted as name_error:
            return ["error", name_error]
        except otp.StartFailed as failure:
            return ["error", failure.reason]
        except ValueError:
            # Elixir has two reasons for a rejected spec, where trio_otp has one exception type.
            child_ids = [child["id"] for child in action[-1].get("children", ())]
            has_duplicates = len(set(child_ids)) < len(child_ids)
            return ["error", "duplicate_id" if has_duplicates else "invalid_spec"]

    async def dispatch_action(self, action):
        match action:
            case ["start" | "start_link" as function_name, node]:
                ref = await getattr(otp, function_name)(self.make_spec(node))
                return self.make_start_result(ref, node["id"], "ignore")
            case ["sleep", milliseconds]:
                await trio.sleep(to_seconds(milliseconds))
            case ["trap", flag]:
                otp.trap_exits(flag)
            case ["reply", tag, value]:
                return otp.reply(self.callers[tag], value) if tag in self.callers else "unknown"
            case ["cancel_timer", tag]:
                return self.timers[tag].cancel() if tag in self.timers else "unknown"
            case [operation, target, *args]:
                address = self.resolve_target(target)
                if address is None:
                    return "unknown"
                if operation.endswith(("_child", "_children")):
                    return await self.run_supervisor_action(address, [operation, *args])
                return await self.run_process_action(address, target, [operation, *args])
        return None

    def make_start_result(self, ref, label, result_if_ignored):
        pid = ref.pid or self.newest_pids[label]
        return ["ok", pid] if pid in self.started_pids else result_if_ignored

    async def run_process_action(self, address, target, action):
        match action:
            case ["call", script, *timeout]:
                return ["ok", await otp.call(address, script, *map(to_seconds, timeout))]
            case ["cast", script]:
                otp.cast(address, script)
            case ["send", script]:
                otp.send(address, script)
            case ["send_after", script, delay]:
                self.timers[script.get("tag")] = otp.send_after(address, script, to_seconds(delay))
            case ["stop", reason, *timeout]:
                await otp.stop(address, decode_reason(reason), *map(to_seconds, timeout))
                return "ok"
            case ["whereis"]:
                return ["ok", otp.whereis(address)]
            case ["exit", reason]:
                otp.send_exit(address, otp.KILL if reason == "kill" else decode_reason(reason))
            case ["link" | "unlink" as function_name]:
                getattr(otp, function_name)(address)
            case ["monitor"]:
                monitor = otp.monitor(address)
                self.monitors[otp.self_pid(), target].append(monitor)
                if isinstance(address, str):
                    self.monitored_names[monitor] = address
            case ["demonitor", flush]:
                if own_monitors := self.monitors[otp.self_pid(), target]:
                    otp.demonitor(own_monitors.pop(), flush=flush)
            case _:
                return await self.run_system_action(address, action)
        return None

    async def run_system_action(self, address, action):
        match action:
            case ["suspend" | "resume" as function_name]:
                await getattr(otp.sys, function_name)(address, **NO_TIMEOUT)
            case ["get_state"]:
                return ["ok", (await otp.sys.get_state(address, **NO_TIMEOUT)).count]
            case ["replace_state", amount]:

                def add_amount(server):
                    server.count += 1  # mutates before it can raise, to test the rollback
                    server.count += amount - 1

                try:
                    return [
                        "ok",
                        (await otp.sys.replace_state(address, add_amount, **NO_TIMEOUT)).count,
                    ]
                except TypeError:
                    return ["error", "callback_failed"]
            case ["change_code", script]:
                try:
                    await otp.sys.change_code(address, extra=script, **NO_TIMEOUT)
                except (RuntimeError, CodeChangeError) as error:
                    return ["error", "not_suspended" if "suspend" in str(error) else error]
            case _:
                raise NotImplementedError(action)
        return "ok"

    async def run_supervisor_action(self, address, action):
        supervisor = self.get_supervisor_ref(address)
        dynamic = isinstance(supervisor, otp.DynamicSupervisorRef)
        match action:
            case ["which_children"] if not self.queue_which_children:
                return ["ok", self.get_child_rows(address)]
            case ["which_children"]:
                rows = []
                await otp.sys.replace_state(
                    address, lambda _: rows.extend(self.get_child_rows(address)), **NO_TIMEOUT
                )
                return ["ok", rows]
            case ["start_child", node]:
                ref = await supervisor.start_child(self.make_spec(node))
                return self.make_start_result(
                    ref, node["id"], "ignore" if dynamic else ["ok", None]
                )
            case ["restart_child", label]:
                return self.make_start_result(
                    await supervisor.restart_child(label), label, ["ok", None]
                )
            case ["terminate_child", label] if dynamic:
                if label not in self.newest_pids:
                    return "unknown"
                await supervisor.terminate_child(self.newest_pids[label])
            case [operation, label]:
                await getattr(supervisor, operation)(label)
        return "ok"


def describe_mismatch(actual, expected):
    """Describe how one step's record differs from Elixir's, or return None if they match."""
    for key, default in (("result", None), ("late", {}), ("tree", {})):
        if actual[key] != expected.get(key, default):
            return f"{key}: {actual[key]}, but Elixir's is {expected.get(key, default)}"
    event_sequences = expected.get("events", [])
    actual_sequences = [
        [event for event in actual["events"] if event[0] in {member[0] for member in sequence}]
        for sequence in event_sequences
    ]
    if actual_sequences != event_sequences or len(actual["events"]) != sum(
        map(len, event_sequences)
    ):
        return f"events: {actual['events']}, but Elixir's are {event_sequences}"
    return None
