"""The observer shows a hibernating server as an idle one, and does not wake it."""

from trio.testing import wait_all_tasks_blocked

import trio_otp as otp

from .test_server import SecretServer, open_observed_tree, request_details, request_report


async def test_hibernating_server_looks_like_idle_server(socket_path):
    children = [
        otp.child(SecretServer, name="awake"),
        otp.child(SecretServer, name="hibernating", hibernate_after=0),
    ]
    async with open_observed_tree(socket_path, *children):
        for name in ("awake", "hibernating"):
            await SecretServer.ref(name).call(SecretServer.ping)
        await wait_all_tasks_blocked()
        tree = (await request_report(socket_path)).tree
        awake, hibernating = tree["root/awake"], tree["root/hibernating"]
        assert (
            hibernating._replace(path=awake.path, label="awake", pid=awake.pid, uptime=awake.uptime)
            == awake
        )
        details = [await request_details(socket_path, name) for name in ("awake", "hibernating")]
        assert str(details[1]).replace("named hibernating", "named awake") == str(details[0])
        assert otp.whereis("hibernating")._endpoint.is_hibernating
