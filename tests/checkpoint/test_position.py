"""The state machine alone, without a pipeline or a process."""

from itertools import islice

import pytest

from safeloader.checkpoint.position import Leader, Phase, Position
from safeloader.upstream.states import numbers_for


def begin(position):
    epoch = position.next_epoch(has_service=True)
    position.begin(epoch, numbers_for(1000 + epoch.number))
    return epoch


def deliver(position, count):
    position.read()
    list(islice(position.tally, count))


def seeded():
    position = Position()
    position.set_seed(5)
    return position


def loaded_in_mid_epoch():
    begin(saved := seeded())
    deliver(saved, 3)
    saved.count_delivered()
    return Position(5, False, saved.generator, saved.epoch, phase=Phase.RESUMING, loaded=True)


def test_an_epoch_stands_until_an_item_is_asked_for():
    position = seeded()
    assert position.needs_epoch
    begin(position)
    assert not position.needs_epoch
    deliver(position, 2)
    assert (position.needs_epoch, position.delivered) == (True, 2)
    assert (begin(position).number, position.delivered) == (1, 0)


def test_later_epochs_continue_the_generator_until_it_is_seeded_again():
    position = seeded()
    first, second = begin(position), begin(position)
    position.set_seed(5)
    third = begin(position)
    assert (second.generator, second.repeat) == (numbers_for(1000), 1)
    assert (third.number, third.generator, third.repeat) == (2, first.generator, 0)


def test_an_epoch_that_is_only_planned_changes_nothing():
    position = seeded()
    assert position.next_epoch(has_service=True) == position.next_epoch(has_service=True)
    assert (position.epoch, position.seed_pending) == (None, True)


@pytest.mark.parametrize(("seed", "expected"), [(5, (0, 3)), (6, (1, 0))])
def test_after_a_load_only_the_saved_seed_keeps_the_position(seed, expected):
    position = loaded_in_mid_epoch()
    assert position.set_seed(seed) == (seed != 5)
    assert (begin(position).number, position.delivered) == expected


def test_a_seed_that_rank_zero_overrules_is_undone():
    position = loaded_in_mid_epoch()
    position.set_seed(6)
    position.undo_reseeding()
    assert (begin(position).number, position.delivered, position.seed) == (0, 3, 5)


def test_a_resumed_epoch_counts_on_and_survives_a_stop_before_its_first_item():
    begin(position := loaded_in_mid_epoch())
    position.stop()
    assert begin(position).number == 0
    deliver(position, 4)
    position.finish(exhausted=True)
    assert (position.delivered, position.epoch.finished, position.phase) == (7, True, Phase.BETWEEN)


def test_a_rewind_forgets_the_count_and_what_the_epoch_carried():
    begin(position := seeded())
    deliver(position, 4)
    position.finish(exhausted=True)
    position.note_carried("Stage.count")
    position.note_carried("Stage.count")
    assert len(position.history) == 1
    position.rewind()
    assert (begin(position).number, position.delivered, position.history) == (0, 0, [])


def test_every_rank_saves_rank_zeros_seed():
    position = Position(seed=12, leader=Leader(seed=10, own_seed=12, torch_generator=None))
    assert position.seeds_for_all_ranks(needs_generator=False) == (10, None, None)
    position.set_seed(22)
    assert position.seeds_for_all_ranks(needs_generator=False) == (20, None, None)
