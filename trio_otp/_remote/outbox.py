"""The encoded messages that wait to be written to one peer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final

from .protocol import Message, encode_batch, encode_message

FULL_BATCH_BYTES: Final = 64 << 10  # A batch that has reached this size takes no further message.


class Outbox:
    """Groups messages into batches, so that one scheduler turn costs one write.

    `capacity` is advisory: senders check `free_bytes`, while replies and signals always fit.
    """

    def __init__(
        self, capacity: int, max_message_bytes: int, on_data: Callable[[], object]
    ) -> None:
        self.batches: deque[bytes] = deque()  # finished, oldest first
        self.free_bytes = capacity
        self._max_message_bytes = max_message_bytes
        self._on_data: Callable[[], object] | None = on_data  # `None` once closed
        self._open_batch: list[bytes] = []
        self._open_bytes = 0

    @property
    def is_empty(self) -> bool:
        return not (self.batches or self._open_batch)

    def encode(self, message: Message) -> bytes:
        try:
            data = encode_message(message)
        except UnicodeEncodeError:
            raise ValueError("a str with a lone surrogate is not serializable") from None
        if len(data) > self._max_message_bytes:
            raise ValueError(
                f"the message takes {len(data):,} bytes, which exceeds the limit of "
                f"{self._max_message_bytes / (1 << 20):.3g} MiB for a message to another node"
            )
        return data

    def append(self, data: bytes) -> None:
        if not self._open_batch:
            if self._on_data is None:
                return
            self._on_data()
        self._open_batch.append(data)
        self._open_bytes += len(data)
        self.free_bytes -= len(data)
        if self._open_bytes >= FULL_BATCH_BYTES:
            self.finish_batch()

    def finish_batch(self, *, allow_empty: bool = False) -> None:
        if self._open_batch or allow_empty:
            batch = encode_batch(self._open_batch)
            self.batches.append(batch)
            self.free_bytes -= len(batch) - self._open_bytes
            self._open_batch.clear()
            self._open_bytes = 0

    def pop_batch(self) -> bytes:
        batch = self.batches.popleft()
        self.free_bytes += len(batch)
        return batch

    def close(self) -> deque[bytes]:
        """Discard all later messages, and return the batches that were never written."""
        self.finish_batch()
        self._on_data = None
        unsent, self.batches = self.batches, deque()
        return unsent
