import random

import pytest
import torch

from safeloader import ConfigError, ReadingServiceInterface, SafeDataLoader2

from torchdata.dataloader2.graph import set_graph_random_seed

from tests.support import LOCAL_SERVICES, MP, RANK_SERVICES, InMainProcess, W, sharded, under_service

every_service = pytest.mark.parametrize("service", [*LOCAL_SERVICES, *RANK_SERVICES])


def shuffled(make_service):
    return SafeDataLoader2(W(48).shuffle().sharding_filter(), reading_service=make_service())


def assert_each_epoch_is_new_and_complete(runs_by_rank):
    epochs = [sum(parts, []) for parts in zip(*runs_by_rank, strict=True)]  # noqa: RUF017
    assert len({tuple(epoch) for epoch in epochs}) == len(epochs) == 3
    assert all(sorted(epoch) == list(range(48)) for epoch in epochs)


@every_service
def test_one_seed_gives_different_epochs_and_a_reproducible_run(service):
    def two_runs(make_service):
        runs = []
        for _ in range(2):
            with shuffled(make_service) as loader:
                loader.seed(7)
                runs.append([list(loader) for _ in range(3)])
        assert runs[0] == runs[1]
        return runs[0]

    assert_each_epoch_is_new_and_complete(under_service(service, two_runs))


@every_service
def test_unseeded_epochs_differ_and_manual_seed_replays_them_on_the_same_loader(service):
    def two_runs(make_service):
        runs = []
        with shuffled(make_service) as loader:
            for _ in range(2):
                torch.manual_seed(11)
                runs.append([list(loader) for _ in range(3)])
        assert runs[0] == runs[1]
        return runs[0]

    assert_each_epoch_is_new_and_complete(under_service(service, two_runs))


@every_service
def test_a_seed_between_two_iters_is_honoured(service):
    def check(make_service):
        with shuffled(make_service) as plain, shuffled(make_service) as loader:
            plain.seed(2)
            iter(loader)
            loader.seed(2)
            return list(loader) == list(plain)

    assert all(under_service(service, check))


@pytest.mark.parametrize("tail", [lambda pipe: pipe, lambda pipe: InMainProcess(pipe).shuffle()])
def test_workers_draw_new_numbers_in_each_epoch_after_one_seed(tail):
    with SafeDataLoader2(
        tail(sharded(8).map(lambda _: random.random())), None, MP(2), strictness="off"
    ) as loader:
        loader.seed(7)
        draws = [draw for _ in range(3) for draw in loader]
    assert len(set(draws)) == 24


def test_a_custom_service_that_only_spawns_generators_gets_new_epochs_too():
    class Spawning(ReadingServiceInterface):
        def initialize(self, datapipe):
            self.pipe = datapipe
            return datapipe

        def initialize_iteration(self, seed_generator, iter_reset_fn=None):
            set_graph_random_seed(self.pipe, seed_generator.spawn(0))

    loader = shuffled(Spawning)
    loader.seed(7)
    assert_each_epoch_is_new_and_complete([[list(loader) for _ in range(3)]])


@pytest.mark.parametrize("seed", [2**64, 1.5, "7", None])
def test_a_seed_that_is_no_uint64_is_refused(seed):
    with pytest.raises(ConfigError, match="uint64"):
        SafeDataLoader2(W(3)).seed(seed)
