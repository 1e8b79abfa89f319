import signal

import pytest
import torch.distributed as dist

from safeloader import RankError
from safeloader.ranks.group import RING_RANKS, Ranks
from safeloader.ranks.lockstep import Lockstep

from tests.support import FORK, W, on_ranks


def connect():
    return Ranks(range(dist.get_world_size()), 30)


@pytest.mark.parametrize("size", [2, RING_RANKS + 1], ids=["ring", "tree"])
def test_content_of_any_size_arrives_and_any_ranks_failure_is_named(size):
    def talk(rank):
        ranks = connect()
        for length in 0, 50, 51, 52, 53, 54, 55, 56, 300_000:
            contents = [" é"[other % 2] * (length * other) for other in range(size)]
            assert ranks.exchange("spoke", contents[rank]) == contents
        for failing in 0, size - 1:
            if rank == failing:
                ranks.announce(ValueError("long " * 999 + "cause"))
            else:
                with pytest.raises(RankError, match=f"rank {failing} raised ValueError: long .* cause"):
                    ranks.exchange("spoke", "x" * 5000)
            assert ranks.exchange("spoke", rank) == list(range(size))
        dist.barrier()
        ranks.close()

    on_ranks(talk, size)


def test_an_exchange_that_ctrl_c_interrupted_is_finished_before_the_next():
    interrupted = FORK.Event()

    def talk(rank):
        ranks = connect()
        if rank:
            assert interrupted.wait(30)
            assert ranks.exchange("spoke", "long" * 99) == ["first", "long" * 99]
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                ranks.exchange("spoke", "first")
            interrupted.set()
        return ranks.exchange("spoke", rank)

    assert on_ranks(talk) == [[0, 1], [0, 1]]


class Notes:
    def __init__(self, rank):
        self.rank, self.note, self.sent, self.heard = rank, 0, 0, []

    def urgent(self):
        return self.note != self.sent

    def outgoing(self):
        self.sent = self.note
        return f"{self.rank}:{self.note}"

    def incoming(self, texts):
        self.heard.append(texts)


def test_what_is_urgent_is_shared_before_its_item_and_the_rest_seldom():
    def read(rank):
        notes = Notes(rank)

        def note(item):
            notes.note += (rank, item) == (1, 30_000)
            return item

        lockstep = Lockstep(W(40_000).map(note), connect(), "drop")
        lockstep.shared = notes
        for item in lockstep:
            if item == 30_000:
                assert notes.heard[-1] == ["0:0", "1:1"]
                before_the_end = len(notes.heard)
        assert before_the_end < len(notes.heard) < 30
        return notes.heard

    first, second = on_ranks(read)
    assert first == second
