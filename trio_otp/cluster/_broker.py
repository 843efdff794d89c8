"""The broker operations of one incarnation, on one connection for writes and one for reads."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import trio

from .._util.formatting import format_id, safe_repr
from . import _scripts, _wire
from ._connection import Argument, BrokerError, Connection, ReplyError
from ._lease import read_lease_clock
from ._settings import Settings

_ENTRIES_PER_READ: Final = 32
_SIZE_LIMIT_SETTINGS: Final = ("proto-max-bulk-len", "client-query-buffer-limit")


@dataclass(frozen=True, slots=True)
class ServerInfo:
    run_id: str
    previous_replication_id: str  # It changes when a replica is promoted.
    uptime_seconds: int
    may_have_lost_data: bool
    eviction_policy: str | None  # `None` if it never evicts
    max_write_bytes: int

    @property
    def max_message_bytes(self) -> int:
        return max(self.max_write_bytes - _wire.MAX_FRAME_OVERHEAD, _wire.MAX_FRAME_OVERHEAD)


class JoinResult(NamedTuple):
    requested_at: float  # on the lease clock
    epoch: bytes
    grace_seconds: float  # until the broker grants global names
    entries: list[list[bytes]]  # the members and the global names, in the form of inbox entries


class Broker:
    def __init__(
        self, settings: Settings, incarnation: str, writer: Connection, reader: Connection
    ) -> None:
        self._settings = settings
        self._writer, self._reader = writer, reader
        prefix = f"trio_otp:{{{settings.cluster}}}:"
        self._script_arguments = (b"1", f"{prefix}cluster".encode(), incarnation.encode())
        self._inbox = f"{prefix}inbox:{incarnation}".encode()

    @property
    def bytes_read(self) -> int:
        """From the inbox. It shows that a long read is making progress."""
        return self._reader.bytes_read

    async def get_server_info(self) -> ServerInfo:
        sections = ("server", "memory", "stats", "replication", "commandstats")
        info = await read_info(self._writer, *sections)
        # A frame is in memory twice while it is written, and must fit beside the other inboxes.
        limits = [_wire.MAX_MESSAGE_BYTES + _wire.MAX_FRAME_OVERHEAD]
        if max_memory := int(info.get("maxmemory", 0)):
            limits.append(max_memory // 4)
        with contextlib.suppress(ReplyError):  # Managed services and ACLs often forbid CONFIG.
            reply = await self._writer.execute("CONFIG", "GET", *_SIZE_LIMIT_SETTINGS)
            limits += map(int, reply.values() if isinstance(reply, dict) else reply[1::2])
        previous_replication_id = info.get("master_replid2", "").strip("0")
        flush_stats = (
            info.get(f"cmdstat_{name}", "") for name in ("flushall", "flushdb", "swapdb")
        )
        policy = info.get("maxmemory_policy", "noeviction")
        return ServerInfo(
            run_id=info.get("run_id", ""),
            previous_replication_id=previous_replication_id,
            uptime_seconds=int(info.get("uptime_in_seconds", 0)),
            may_have_lost_data=(
                any(re.match("calls=[1-9]", stats) for stats in flush_stats)
                or info.get("evicted_keys", "0") != "0"
                or bool(previous_replication_id)
            ),
            eviction_policy=(
                None
                if policy == "noeviction" or info.get("maxmemory") == "0"
                else format_id(policy)
            ),
            max_write_bytes=min(limits),
        )

    async def try_join(self, server: ServerInfo, last_epoch: bytes) -> JoinResult | bytes:
        """If the name is taken, return a value that changes whenever its owner renews its lease."""
        settings = self._settings
        # A broker that has lost its data may have granted names whose owners still act.
        if server.may_have_lost_data:
            grace_period = settings.lease
        elif server.run_id and server.run_id == settings.address.first_run:
            grace_period = 0
        else:
            grace_period = max(0, settings.lease - max(0, server.uptime_seconds - 1))
        requested_at = read_lease_clock()
        with trio.fail_after(settings.connect_timeout):
            status, detail, *state = await self.run_script(
                _scripts.JOIN,
                *(settings.name, int(settings.lease * 1000), _wire.VERSION),
                server.run_id + server.previous_replication_id,
                *(int(grace_period * 1000), last_epoch, settings.backlog),
            )
        if status == b"version":
            version = safe_repr(detail.decode(errors="replace"))
            raise BrokerError(f"the cluster has wire version {version}, not {_wire.VERSION}")
        if status == b"taken":
            return bytes(detail)
        grace_milliseconds, members, names = state
        entries = [[b"up", member, b"name", name] for member, name in _pair_up(members)]
        entries += ([b"registered", key, b"owner", owner] for key, owner in _pair_up(names) if key)
        return JoinResult(requested_at, detail, grace_milliseconds / 1000, entries)

    async def run_script(self, script: str, *args: Argument) -> Any:
        """Return the script's result. Raise `BrokerError` if the incarnation has no lease."""
        while True:
            try:
                result = await self._writer.execute(
                    b"EVALSHA", _compute_digest(script), *self._script_arguments, *args
                )
            except ReplyError as error:
                if error.code != "NOSCRIPT":
                    raise
                await self._writer.execute("SCRIPT", "LOAD", script)
                continue
            if result is None:
                raise BrokerError("its lease has expired, or the broker has lost a key")
            return result

    async def read_inbox(self, after_id: bytes) -> list[tuple[bytes, list[bytes]]]:
        """Return the next entries, or none if a lease passes without any."""
        lease = self._settings.lease
        reply = await self._reader.execute(
            *(b"XREAD", b"COUNT", _ENTRIES_PER_READ, b"BLOCK", int(lease * 1000)),
            *(b"STREAMS", self._inbox, after_id),
            block_seconds=lease,
        )
        return dict(reply)[self._inbox] if reply else []  # RESP2 has pairs where RESP3 has a map.


async def read_info(connection: Connection, *sections: str) -> dict[str, str]:
    text = (await connection.execute("INFO", *sections)).decode(errors="replace")
    return dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))


@functools.cache
def _compute_digest(script: str) -> bytes:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest().encode()


def _pair_up(items: list[bytes]) -> zip[tuple[bytes, bytes]]:
    return zip(items[::2], items[1::2], strict=True)
