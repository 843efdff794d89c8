"""The other nodes that one incarnation can reach, and the frames that arrive from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from .._remote.dispatcher import Dispatcher
from .._remote.endpoints import RemoteEndpoint
from .._remote.identities import Identities
from .._remote.outbox import Outbox
from .._remote.peer import Peer
from .._remote.protocol import ProtocolError
from ._codec import Codec
from ._connection import BrokerError
from ._settings import NODE_NAME_PATTERN
from ._wire import decode_frame
from ._writer import Member, Writer

_MAX_CACHED_ENDPOINTS: Final = 10_000  # for each member


class Membership:
    def __init__(
        self,
        identities: Identities,
        codec: Codec,
        writer: Writer,
        backlog: int,
        report_refusal: Callable[[str], None],
    ) -> None:
        self.by_name: dict[str, Member] = {}
        self.by_incarnation: dict[str, Member] = {}
        self._identities = identities
        self._codec = codec
        self._writer = writer
        self._backlog = backlog
        self._report_refusal = report_refusal

    def add(self, incarnation: str, name: str) -> None:
        if not NODE_NAME_PATTERN.fullmatch(name):
            raise ProtocolError("it announces a node with an invalid name")
        if name in self.by_name or incarnation in self.by_incarnation:
            raise ProtocolError(f"it announces {name}, which is a member already")
        writer = self._writer
        outbox = Outbox(
            self._backlog, self._codec.max_message_bytes, lambda: writer.schedule_write(member)
        )
        peer = Peer(name, incarnation, self._identities, self._codec, outbox)
        member = Member(peer, Dispatcher(peer, self._identities, self._report_refusal))
        self.by_name[name] = self.by_incarnation[incarnation] = member

    def remove(self, member: Member) -> None:
        peer = member.peer
        del self.by_name[peer.name], self.by_incarnation[peer.incarnation]
        member.endpoint_cache.clear()
        member.dispatcher.close(member.in_flight_count)

    def find_endpoint(self, node: str, name: str) -> RemoteEndpoint | None:
        if (member := self.by_name.get(node)) is None:
            return None
        cache = member.endpoint_cache
        if (endpoint := cache.get(name)) is None:
            if len(cache) >= _MAX_CACHED_ENDPOINTS:
                cache.clear()
            incarnation = member.peer.incarnation
            endpoint = cache[name] = RemoteEndpoint(self._identities, node, incarnation, name, name)
        return endpoint

    def has_unanswered_calls(self) -> bool:
        return any(member.dispatcher.callers for member in self.by_name.values())

    def send_trailing_frames(self) -> None:
        for member in self.by_name.values():
            if member.needs_trailing_frame and member.peer.outbox.is_empty:
                member.peer.outbox.finish_batch(allow_empty=True)
                self._writer.schedule_write(member)

    async def handle_frame(self, frame: bytes) -> None:
        try:
            sender, sequence_number, messages = decode_frame(frame)
            if (member := self.by_incarnation.get(sender)) is None:
                raise ProtocolError("its sender is not in the cluster")
            if sequence_number <= member.received_count:
                raise ProtocolError(f"{member.peer.name} has sent frame {sequence_number} before")
        except ProtocolError as error:
            self._report_refusal(f"refused a frame: {error}")
            return
        member.received_count += 1
        if sequence_number > member.received_count:
            raise BrokerError(f"frame {member.received_count} from {member.peer.name} is missing")
        await member.dispatcher.dispatch_batch(messages)
