"""A process's mailbox, with its `Backlog`, behaves as a plain list of envelopes."""

import random

import pytest

import trio_otp as otp
from trio_otp._process.backlog import BATCH_SIZE, Backlog, Batch
from trio_otp._process.endpoint import INFO, NOTIFICATION


@pytest.mark.parametrize(
    "argument_lists",
    [[(), ()], [(1,), (2,)], [(1, 2), (3, 4)], [(), (1,), ((2, 3), 4), ()]],
    ids=["none", "one", "two", "mixed"],
)
def test_packed_batch_unpacks_to_equal_envelopes_repeatedly(argument_lists):
    envelopes = [(f"kind{index}", args, object()) for index, args in enumerate(argument_lists)]
    batch = Batch(envelopes)
    batch.pack()
    assert (len(batch), batch.count_messages()) == (0, len(envelopes))
    assert [list(batch.unpack()), list(batch.unpack())] == [envelopes, envelopes]


async def test_eviction_skips_priority_messages_and_finds_nothing_among_only_those():
    backlog = Backlog()
    assert backlog.evict_oldest() is None
    backlog.start_batch(notification := (NOTIFICATION, (0,), None))
    assert backlog.evict_oldest() is None
    backlog.start_batch(message := (INFO, (1,), None))
    assert backlog.evict_oldest() == message
    assert list(backlog.ready_queue) == [notification]


class MailboxModel:
    """Applies each operation to a process and to the list `expected`, and compares the results."""

    def __init__(self, process, rng, mailbox_size):
        self.process, self.rng, self.mailbox_size = process, rng, mailbox_size
        self.expected = []
        self.delivered_count = 0
        self.removed_count = 0
        self.suspended_searches = {}  # modulus: (scan offset, the first message number after it)

    def choose_count(self):
        return self.rng.choice([1, 1, 2, 5, BATCH_SIZE - 1, BATCH_SIZE + 1, 3 * BATCH_SIZE])

    def deliver_messages(self):
        extra_counts = self.rng.choice([[0], [1], [0, 1, 2]])
        priority_share = self.rng.choice([0, 0, 0.1, 1])
        for _ in range(self.choose_count()):
            kind = NOTIFICATION if self.rng.random() < priority_share else INFO
            envelope = (kind, (self.delivered_count, *"x" * self.rng.choice(extra_counts)), None)
            self.process.deliver(envelope)
            self.delivered_count += 1
            self.expected.append(envelope)
            if kind == INFO and len(self.expected) > self.mailbox_size:
                oldest = next(queued for queued in self.expected if queued[0] == INFO)
                self.expected.remove(oldest)
                self.removed_count += oldest is not envelope

    def dequeue_messages(self):
        for _ in range(min(self.choose_count(), len(self.expected))):
            assert self.process.dequeue() == self.expected.pop(0)
            self.removed_count += 1

    def search(self):
        modulus = self.rng.choice([7, 300, 1100, 10**9])
        scan_offset, first_number = self.suspended_searches.pop(modulus, (0, 0))
        examined = []

        def is_match(envelope):
            return envelope[1][0] % modulus == modulus - 1

        def examine(envelope):
            examined.append(envelope)
            return is_match(envelope)

        match = self.process.remove_first_match(examine, scan_offset)
        assert match == next(filter(is_match, self.expected), None)
        assert len(examined) <= self.delivered_count - first_number
        if match is None:
            self.suspended_searches[modulus] = (self.process.scan_offset, self.delivered_count)
        else:
            self.expected.remove(match)
            self.removed_count += 1

    def search_with_failing_predicate(self):
        if self.expected:
            number = self.rng.choice(self.expected)[1][0]
            with pytest.raises(ZeroDivisionError):
                self.process.remove_first_match(lambda queued: 0 / (queued[1][0] - number))

    def release_buffers(self):
        self.process.release_buffers()


@pytest.mark.parametrize("mailbox_size", [1, 3, 700, 10**6])
@pytest.mark.parametrize("seed", range(10))
async def test_random_operations_match_list(seed, mailbox_size, caplog):
    caplog.set_level("CRITICAL", "trio_otp")
    rng = random.Random(seed)
    async with otp.open_mailbox(mailbox_size=mailbox_size, on_full="drop_oldest") as pid:
        model = MailboxModel(process := pid._endpoint, rng, mailbox_size)
        operations = [model.deliver_messages, model.dequeue_messages, model.search] * 3
        operations += [model.search_with_failing_predicate, model.release_buffers]
        for _ in range(120):
            rng.choice(operations)()
            assert process.queue_length == len(model.expected)
            assert process.dequeued_count == model.removed_count
        assert list(process.drain()[0]) == model.expected
