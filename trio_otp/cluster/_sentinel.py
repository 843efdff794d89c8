"""Finding the current primary through Sentinel."""

from __future__ import annotations

import contextlib
import dataclasses

import trio

from .._util.formatting import format_id, safe_repr
from ._connection import BROKER_ERRORS, BrokerError, format_broker_error, open_connection
from ._url import BrokerAddress, Host


async def find_primary(address: BrokerAddress, timeout: float) -> tuple[Host, Host]:
    """Return the primary, and the first sentinel that named it."""
    failures = []
    for sentinel in address.hosts:
        failure = "it timed out"
        with trio.move_on_after(timeout / len(address.hosts)):
            try:
                primary = await _query_sentinel(address, sentinel)
                # A sentinel that has missed a failover still names the demoted primary.
                async with open_connection(primary, address.connection) as connection:
                    if b"role:master" in await connection.execute("INFO", "replication"):
                        return primary, sentinel
                failure = f"it names {format_id(str(primary))}, which is a replica"
            except BROKER_ERRORS as error:
                failure = format_broker_error(error)
        failures.append(f"{format_id(str(sentinel))}: {failure}")
    raise BrokerError(f"no sentinel leads to a usable primary ({'; '.join(failures)})")


async def watch_primary(
    address: BrokerAddress, primary: Host, sentinel: Host, interval: float, timeout: float
) -> None:
    """Raise `BrokerError` once `sentinel` names another primary.

    A replaced primary keeps accepting writes until Sentinel reconfigures it, which can take longer
    than a lease. An unreachable sentinel is no reason to disconnect.
    """
    current_primary = primary
    while current_primary == primary:
        await trio.sleep(interval)
        with trio.move_on_after(timeout), contextlib.suppress(*BROKER_ERRORS):
            current_primary = await _query_sentinel(address, sentinel)
    raise BrokerError(f"Sentinel has failed over to {format_id(str(current_primary))}")


async def _query_sentinel(address: BrokerAddress, sentinel: Host) -> Host:
    assert address.sentinel is not None
    master_name = address.sentinel.master_name
    options = dataclasses.replace(
        address.connection,
        db=0,
        username=address.sentinel.username,
        password=address.sentinel.password,
    )
    async with open_connection(sentinel, options) as connection:
        reply = await connection.execute("SENTINEL", "GET-MASTER-ADDR-BY-NAME", master_name)
    match reply:
        case [bytes(host), bytes(port)] if port.isdigit():
            return Host(host.decode(errors="replace"), int(port))
    raise BrokerError(f"it does not monitor master_name={safe_repr(master_name)}")
