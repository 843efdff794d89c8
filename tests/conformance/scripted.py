"""Servers that run the script contained in each message."""

from contextvars import ContextVar

import trio_otp as otp

from .terms import CodeChangeError, decode_reason, to_seconds

current_runner = ContextVar("current_play")


class BareServer(otp.GenServer):
    graceful = False  # In Elixir, only a server that traps exits drains its mailbox at a stop.

    def __init__(self, node):
        self.runner = current_runner.get()
        self.node = node
        self.trap_exit = node.get("trap", False)
        self.count = 0

    async def init(self):
        instance_number = self.runner.register_process(otp.self_pid(), self.node)
        self.record_event("init")
        scripts = self.node.get("init", [{}])
        match await self.run_script(scripts[min(instance_number, len(scripts)) - 1], ["ok"]):
            case ["ok", *then]:
                return decode_next_action(then)
            case ["ignore"]:
                return otp.IGNORE
            case ["stop", reason]:
                return otp.Stop(decode_reason(reason))
        return "nonsense"

    def record_event(self, *event):
        self.runner.record_event(otp.self_pid(), *event)

    async def run_script(self, script, default):
        for action in script.get("do", []):
            result = await self.runner.run_action(action)
            if result is not None:
                self.record_event("did", action[0], result)
        match script.get("ret", default):
            case ["raise", text]:
                raise RuntimeError(text)
            case ["exit", reason]:
                raise otp.Exit(decode_reason(reason))
            case return_value:
                return return_value


class ScriptedServer(BareServer):
    async def handle_call(self, script, caller):
        tag = script.get("tag")
        self.runner.callers[tag] = caller
        self.record_event("call", tag, self.count)
        match await self.run_script(script, ["reply"]):
            case ["reply", *then]:
                result = otp.Reply(tag, then=decode_next_action(then))
            case ["noreply", *then]:
                result = otp.NoReply(then=decode_next_action(then))
            case ["stop_reply", reason]:
                result = otp.Reply(tag, then=otp.Stop(decode_reason(reason)))
            case ["stop", reason]:
                result = otp.NoReply(then=otp.Stop(decode_reason(reason)))
            case _:
                return "nonsense"
        self.count += 1
        return result

    async def handle_cast(self, script):
        return await self.handle_script("cast", script.get("tag"), script)

    async def handle_continue(self, script):
        return await self.handle_script("continue", script.get("tag"), script)

    async def handle_info(self, message):
        match message:
            case dict():
                return await self.handle_script("info", message.get("tag"), message)
            case otp.TIMEOUT:
                return await self.handle_script("info", "timeout", self.node.get("on_timeout", {}))
            case otp.Exited(pid, reason):
                return await self.handle_script("info", ["exit", pid, reason], {})
            case otp.Down(monitor, pid, reason):
                monitored = self.runner.monitored_names.get(monitor, pid)
                return await self.handle_script("info", ["down", monitored, reason], {})
        return await self.handle_script("info", "stray", {})

    async def handle_script(self, callback, description, script):
        self.record_event(callback, description, self.count)
        match await self.run_script(script, ["noreply"]):
            case ["noreply", *then]:
                step = decode_next_action(then)
            case ["stop", reason]:
                step = otp.Stop(decode_reason(reason))
            case ["reply", *_]:
                return otp.Reply(description)
            case _:
                return "nonsense"
        self.count += 1
        return step

    async def code_change(self, old_version, script):
        self.record_event("code_change", script.get("tag"), self.count)
        self.count += 1  # mutates before it can raise, to test the rollback
        match await self.run_script(script, ["ok"]):
            case ["error", reason]:
                raise CodeChangeError(reason)

    async def terminate(self, reason):
        self.record_event("terminate", reason, self.count)
        await self.run_script(self.node.get("terminate", {}), ["ok"])


def decode_next_action(then):
    match then:
        case [["timeout", milliseconds]]:
            return otp.Timeout(to_seconds(milliseconds))
        case [["hibernate"]]:
            return otp.HIBERNATE
        case [["continue", script]]:
            return otp.Continue(script)
    return None
