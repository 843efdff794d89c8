"""The part of a mailbox that exists only once more than one message is queued.

Oldest first, its messages are in:

- `ready_queue`, from which the reader pops;
- `_scanned_batches`, which a search has received from the channel and left packed;
- the memory channel, which is opened for the first full batch. It carries batches because a send
  and a receive would be a quarter of the cost of a cast;
- `tail_batch`, which grows until it is full or the reader takes it.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count, islice, repeat
from math import inf
from typing import Final, TypeAlias

import trio

from .endpoint import Envelope, PendingCall, is_priority

BATCH_SIZE: Final = 256
FIRST_REPORT_THRESHOLD: Final = 10_000
Predicate: TypeAlias = Callable[[Envelope], object]


class Batch(list[Envelope]):
    """Envelopes in order. While it is packed, only `unpack` and `count_messages` see them.

    An envelope is two tuples, and the cycle collector stops every task while it visits them all.
    A packed batch is a few objects, and a fifth of the memory.
    """

    __slots__ = ("_callers", "_kinds", "_lengths", "_values")

    _kinds: tuple[str, ...]
    _callers: tuple[PendingCall | None, ...]
    _lengths: list[int] | None  # Of each `args`, unless they are all equal.
    _values: Sequence[Sequence[object]]  # One column per argument, or one flat column.

    def pack(self) -> None:
        self._kinds, arguments, self._callers = zip(*self, strict=True)
        try:
            self._values, self._lengths = [*zip(*arguments, strict=True)], None
        except ValueError:
            self._values = [[*chain.from_iterable(arguments)]]
            self._lengths = [*map(len, arguments)]
        self.clear()

    def count_messages(self) -> int:
        return len(self) or len(self._kinds)

    def unpack(self) -> Iterable[Envelope]:
        """Iterate over the envelopes, or over equal ones."""
        if self:
            return self
        arguments: Iterable[tuple[object, ...]]
        if self._lengths is not None:
            arguments = map(tuple, map(islice, repeat(iter(self._values[0])), self._lengths))
        else:
            arguments = zip(*self._values, strict=True) if self._values else repeat(())
        return zip(self._kinds, arguments, self._callers, strict=False)


class Backlog:
    __slots__ = (
        "_channel",
        "_eviction_offset",
        "_removed_count",
        "_scanned_batches",
        "_sent_batch_count",
        "blocked_senders",
        "loaded_count",
        "ready_queue",
        "report_threshold",
        "tail_batch",
    )

    def __init__(self) -> None:
        self.ready_queue: deque[Envelope] = deque()
        self.tail_batch: Batch | None = None
        self.blocked_senders: OrderedDict[PendingCall, Envelope] | None = None
        self.report_threshold = FIRST_REPORT_THRESHOLD  # The length for the next `BacklogGrew`.
        self.loaded_count = 0  # How many messages have ever entered `ready_queue`.
        self._removed_count = 0  # How many a search has removed from `_scanned_batches`.
        self._eviction_offset = 0  # `loaded_count` of the messages known to have priority.
        self._sent_batch_count = 0  # How many are in the channel.
        self._scanned_batches: deque[Batch] | None = None
        self._channel: (
            tuple[trio.MemorySendChannel[Batch], trio.MemoryReceiveChannel[Batch]] | None
        ) = None

    @property
    def dequeued_count(self) -> int:
        return self.loaded_count - len(self.ready_queue) + self._removed_count

    def block_sender(self, sender: PendingCall, envelope: Envelope) -> None:
        self.blocked_senders = self.blocked_senders or OrderedDict()
        self.blocked_senders[sender] = envelope

    def start_batch(self, first_envelope: Envelope) -> Batch | None:
        """Enqueue a message in a new batch. Return the previous one if it is still queued."""
        full_batch, self.tail_batch = self.tail_batch, Batch((first_envelope,))
        if full_batch is not None:
            if self._channel is None:
                self._channel = trio.open_memory_channel(inf)
            self._channel[0].send_nowait(full_batch)
            self._sent_batch_count += 1
        return full_batch

    def _receive_batch(self) -> Batch | None:
        if self._sent_batch_count and self._channel is not None:
            self._sent_batch_count -= 1
            return self._channel[1].receive_nowait()
        batch, self.tail_batch = self.tail_batch, None
        return batch

    def load_envelopes(self, envelopes: Iterable[Envelope]) -> None:
        self.loaded_count -= len(self.ready_queue)
        self.ready_queue += envelopes
        self.loaded_count += len(self.ready_queue)

    def load_batch(self) -> deque[Envelope]:
        """Move the next batch to `ready_queue`, if there is one."""
        batch = self._scanned_batches.popleft() if self._scanned_batches else self._receive_batch()
        if batch is not None:
            self.load_envelopes(batch.unpack())
        return self.ready_queue

    def remove_first_match(self, predicate: Predicate, scan_count: int | None) -> Envelope | None:
        """Remove the oldest match among the newest `scan_count` messages, or among all of them.

        The cost depends only on the messages examined, and batches without a match stay packed.
        """
        if scan_count is None:
            queue = self.ready_queue or self.load_batch()
            if (envelope := self._remove_ready_match(predicate, len(queue))) is not None:
                return envelope
        batches = self._scanned_batches = self._scanned_batches or deque()
        while (batch := self._receive_batch()) is not None:
            if batches or not batch or scan_count is None:
                batches.append(batch)
            else:
                self.load_envelopes(batch)
        if scan_count is None:
            return self._remove_batch_match(predicate, enumerate(batches), 0)
        if not batches:
            return self._remove_ready_match(predicate, scan_count)
        candidates: deque[tuple[int, Batch]] = deque()
        for index, batch in zip(count(len(batches) - 1, -1), reversed(batches)):
            if scan_count <= 0:
                break
            scan_count -= batch.count_messages()
            candidates.appendleft((index, batch))
        if scan_count > 0 and (envelope := self._remove_ready_match(predicate, scan_count)):
            return envelope
        return self._remove_batch_match(predicate, candidates, max(0, -scan_count))

    def _remove_batch_match(
        self, predicate: Predicate, indexed_batches: Iterable[tuple[int, Batch]], skip_count: int
    ) -> Envelope | None:
        for batch_index, batch in indexed_batches:
            for index, envelope in islice(enumerate(batch.unpack()), skip_count, None):
                if predicate(envelope):
                    batch[:] = batch.unpack()
                    del batch[index]
                    if not batch and self._scanned_batches:
                        del self._scanned_batches[batch_index]
                    self._removed_count += 1
                    return envelope
            skip_count = 0
        return None

    def _remove_ready_match(self, predicate: Predicate, scan_count: int) -> Envelope | None:
        queue = self.ready_queue
        # Reading from the right end makes a resumed search cost only the new messages.
        unscanned = (
            queue if scan_count >= len(queue) else [*islice(reversed(queue), scan_count)][::-1]
        )
        for index, envelope in enumerate(unscanned, len(queue) - len(unscanned)):
            if predicate(envelope):
                del queue[index]
                return envelope
        return None

    def evict_oldest(self) -> Envelope | None:
        """Remove the oldest message without priority. Each priority message is skipped once."""
        queue = self.ready_queue
        index = max(0, len(queue) - (self.loaded_count - self._eviction_offset))
        evicted = None
        while evicted is None and (index < len(queue) or index < len(self.load_batch())):
            kind, _, _ = queue[index]
            if is_priority(kind):
                index += 1
            else:
                evicted = queue[index]
                del queue[index]
        self._eviction_offset = self.loaded_count - (len(queue) - index)
        return evicted


# Shared by all the processes that have no backlog, so that reading one needs no `None` check.
EMPTY_BACKLOG: Final = Backlog()
