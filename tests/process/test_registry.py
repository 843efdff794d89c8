import pytest
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import Counter, wait_forever


async def test_unique_registry_keys_work_as_names():
    registry = otp.Registry()
    async with otp.open_mailbox() as own_pid:
        name = otp.Via(registry, ("room", 1))
        ref = await otp.start(Counter, 4, name=name)
        assert await Counter.ref(otp.Via(registry, ("room", 1))).call(Counter.get_value) == 4
        assert otp.whereis(otp.Via(otp.Registry(), ("room", 1))) is None
        with pytest.raises(otp.AlreadyStarted):
            await otp.start(Counter, name=name)
        with pytest.raises(otp.AlreadyStarted):
            registry.register(("room", 1))
        registry.register("mine", "old")
        registry.register("mine", "new")
        assert (registry.lookup("mine"), registry.count()) == ([(own_pid, "new")], 2)
        assert registry.keys(ref.pid) == [("room", 1)]
        registry.unregister("mine")
        registry.unregister(("room", 1))  # Registered by another process, so it stays.
        assert registry.keys() == [("room", 1)]
    assert (registry.count(), registry.keys()) == (0, [])


async def test_registry_entries_are_removed_before_restart():
    registry, counts = otp.Registry("duplicate"), []

    async def subscribe():
        registry.register("news")
        registry.register("sport")
        await wait_forever()

    def on_event(event):
        if isinstance(event, otp.events.ProcessStarted):
            counts.append(registry.count())

    async with otp.open_supervisor([otp.child(subscribe, name="s")]):
        with otp.events.subscribe(on_event):
            pid = otp.whereis("s")
            otp.send_exit(pid, otp.KILL)
            await wait_all_tasks_blocked()
        assert (counts, registry.keys(pid), registry.count()) == ([0], [], 2)


async def test_dispatch_calls_every_entry_despite_errors():
    registry, received = otp.Registry("duplicate"), []

    async def subscribe(prefix):
        registry.register("news", prefix)
        received.append(await otp.receive())

    def send_prefix(pid, prefix):
        otp.send(pid, prefix + "!")

    async with otp.open_mailbox():
        for prefix in ("a", None, "b"):
            otp.spawn(subscribe, prefix)
        await wait_all_tasks_blocked()
        with pytest.raises(ExceptionGroup):
            registry.dispatch("news", send_prefix)
        registry.dispatch("unregistered", send_prefix)
        await wait_all_tasks_blocked()
        assert (sorted(received), registry.count()) == (["a!", "b!"], 1)
        with pytest.raises(TypeError, match="unique"):
            await otp.start(Counter, name=otp.Via(registry, "news"))


async def test_via_accepts_custom_registry():
    class Table(dict):
        whereis_name, unregister_name = dict.get, dict.pop

        def register_name(self, key, pid):
            return self.setdefault(key, pid) is pid

    table = Table()
    async with otp.open_supervisor([otp.child(Counter, name=otp.Via(table, "c"))]):
        counter = Counter.ref(otp.Via(table, "c"))
        otp.send_exit(counter, otp.KILL)
        assert await counter.call(Counter.increment) == 1
        assert table == {"c": counter.pid}
    assert table == {}
