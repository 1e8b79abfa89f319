import threading
import warnings
from itertools import zip_longest

import pytest
import torch
import torch.distributed as dist

from safeloader import ConfigError, LoaderWarning, RankError, SafeDataLoader2

from tests.support import DI, RANK_SERVICES, W, on_ranks, sharded


def is_kept(item):
    """Of 3 ranks, rank 0 has 40 items, rank 1 has 3, and rank 2 has 16."""
    return item < (120, 9, 48)[item % 3]


def uneven():
    return sharded(120).filter(is_kept)


def in_global_order(per_rank):
    return [item for step in zip_longest(*per_rank) for item in step if item is not None]


@pytest.mark.parametrize("make_service", RANK_SERVICES.values(), ids=RANK_SERVICES)
def test_balance_deals_the_global_sequence_and_leaves_less_than_a_step(make_service):
    def read(rank):
        warnings.simplefilter("error", LoaderWarning)
        pipe = uneven().map(lambda item: {"id": torch.arange(999)[item : item + 1]})
        epochs = []
        for policy in "keep", "balance":
            with SafeDataLoader2(pipe, reading_service=make_service(), uneven_ranks=policy) as loader:
                epochs += [[row["id"].item() for row in loader] for _ in range(2)]
        return epochs

    kept, _, first, second = zip(*on_ranks(read, 3), strict=True)
    assert [len(each) for each in first] == [19, 19, 19]
    assert in_global_order(first) == in_global_order(second) == in_global_order(kept)[:57]


def test_balance_gives_the_length_feeds_a_rank_with_nothing_and_reports_what_cannot_work():
    def balanced(pipe):
        return SafeDataLoader2(pipe, reading_service=DI(), uneven_ranks="balance", strictness="off")

    def check(rank):
        with balanced(sharded(5).concat(sharded(5), sharded(5))) as loader:
            assert len(loader) == len(list(loader)) == 7
        with balanced(sharded(8).filter(lambda _: rank == 1)) as loader:
            assert list(loader) == [[1, 5], [3, 7]][rank]
        with balanced(sharded(1)) as loader, pytest.raises(RankError, match="no data for rank 1"):
            list(loader)
        locks = sharded(8).filter(lambda _: rank == 1).map(lambda _: threading.Lock())
        with balanced(locks) as loader:
            with pytest.raises(ConfigError if rank else RankError, match="cannot be pickled"):
                list(loader)
            dist.barrier()
        with pytest.raises(ConfigError, match="fullsync"):
            balanced(sharded(8).fullsync().map(abs))
        with pytest.raises(ConfigError, match="DistributedReadingService"):
            SafeDataLoader2(W(8), uneven_ranks="balance")

    on_ranks(check)


def test_the_warning_of_drop_gives_the_amount_and_suggests_balance():
    def read(rank):
        endless = sharded(8).concat(W(9).cycle() if rank else W(0))
        messages = []
        for pipe in uneven(), endless:
            loader = SafeDataLoader2(pipe, reading_service=DI(), strictness="off", uneven_ranks="drop")
            with loader, pytest.warns(LoaderWarning, match='uneven_ranks="balance"') as caught:
                list(loader)
            messages.append(str(caught[-1].message))
        return messages

    for exact, bounded in on_ranks(read, 3):
        assert "50 of the epoch's 59 items (84.7%)" in exact
        assert "at least" in bounded
