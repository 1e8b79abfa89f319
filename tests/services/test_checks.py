import pytest
import torch

from safeloader import ConfigError, SafeDataLoader2, Shuffle

from tests.support import DI, IP, MP, SEQ, InMainProcess, W, sharded

pytestmark = pytest.mark.usefixtures("leaves_nothing")


class Forgetful(MP):
    def __init__(self):
        pass


def twice(service):
    return SEQ(service, service)


REFUSED = [
    (
        lambda: {"reading_service": SEQ(MP(2), DI())},
        r"SequentialReadingService\(DistributedReadingService\(\), Multi",
    ),
    (lambda: {"reading_service": SEQ(SEQ(MP(2)), SEQ(IP(), DI()))}, "Put it first"),
    (lambda: {"reading_service": SEQ(MP(2), MP(1))}, "num_workers=3"),
    (lambda: {"reading_service": SEQ(DI(), DI())}, "Keep one"),
    (lambda: {"reading_service": twice(IP())}, "twice"),
    (lambda: {"reading_service": SEQ(IP(prefetch_cnt=2), MP(2))}, "Put it after"),
    (lambda: {"reading_service": MP}, r"Make an instance: MultiProcessingReadingService\(\.\.\.\)"),
    (lambda: {"reading_service": [DI(), MP(2)]}, "separate arguments"),
    (lambda: {"reading_service": "multiprocessing"}, "num_workers=2"),
    (lambda: {"reading_service": SEQ([DI(), MP(2)])}, "separate arguments"),
    (lambda: {"reading_service": SEQ(DI, MP(2))}, "Make an instance"),
    (lambda: {"reading_service": SEQ(None)}, "not None"),
    (lambda: {"reading_service": Shuffle()}, "datapipe_adapter_fn="),
    (lambda: {"reading_service": Forgetful()}, r"super\(\).__init__"),
    *((lambda count=count: {"reading_service": MP(count)}, "num_workers=2") for count in (-1, 2.0, True)),
    (lambda: {"reading_service": MP(2, worker_prefetch_cnt=None)}, "worker_prefetch_cnt=2"),
    (lambda: {"reading_service": MP(2, main_prefetch_cnt=-1)}, "main_prefetch_cnt=2"),
    (lambda: {"reading_service": IP(prefetch_cnt=-1)}, "prefetch_cnt=2"),
    (lambda: {"reading_service": DI(timeout=0)}, "timeout=60"),
    (
        lambda: {"reading_service": MP(2, worker_init_fn=lambda worker_id: None)},
        r"def worker_init_fn\(datapipe, worker_info\)",
    ),
    (lambda: {"reading_service": IP(reset_fn=lambda pipe, info: pipe)}, "seed_generator"),
    (lambda: {"reading_service": MP(2, worker_reset_fn=3)}, "must be a function"),
    (lambda: {"datapipe_adapter_fn": MP(2)}, r"reading_service=MultiProcessingReadingService"),
    (lambda: {"datapipe_adapter_fn": [Shuffle(), MP]}, r"reading_service=MultiProcessingReadingService"),
    (lambda: {"datapipe_adapter_fn": Shuffle}, r"datapipe_adapter_fn=Shuffle\("),
    (lambda: {"datapipe_adapter_fn": 32}, "cannot be called"),
    (lambda: {"datapipe_adapter_fn": lambda pipe: None}, "return datapipe"),
    (lambda: {"datapipe": [1, 2]}, "IterableWrapper"),
    (lambda: {"datapipe": W(2).fork(2)}, "one of its DataPipes"),
    (lambda: {"datapipe": torch.utils.data.TensorDataset(torch.ones(2))}, "from_dataset"),
    (lambda: {"datapipe": sharded}, "call it"),
    (lambda: {"strictness": "paranoid"}, "standard"),
    (lambda: {"rules": {"missing-shardin": "off"}}, "missing-sharding"),
    (lambda: {"share": torch.ones(2)}, r"share=\[the_object\]"),
    (lambda: {"share": ["a.jpg", "b.jpg"]}, r"share=\[the_list\]"),
    (lambda: {"share": [W(2)]}, "Share the data"),
    *(
        (lambda service=service: {"timeout": 5, "reading_service": service()}, "has none")
        for service in (lambda: None, IP, lambda: MP(0))
    ),
    *(
        (lambda seconds=seconds: {"timeout": seconds, "reading_service": MP(2)}, "timeout=60")
        for seconds in (0, -1, "5", True, float("nan"))
    ),
    *((lambda count=count: {"max_restarts": count}, "max_restarts=1") for count in (-1, 1.5, True, None)),
    (lambda: {"uneven_ranks": "pad"}, '"drop", "keep" or "error"'),
]


@pytest.mark.parametrize(("arguments", "message"), REFUSED)
def test_what_can_never_work_is_refused_with_what_to_type(arguments, message):
    with pytest.raises(ConfigError, match=message):
        SafeDataLoader2(**{"datapipe": sharded(4), **arguments()})


def test_a_running_or_finished_service_is_refused_and_a_fresh_one_serves_two_loaders():
    service = SEQ(MP(2))
    with (
        SafeDataLoader2(sharded(4), None, service) as first,
        SafeDataLoader2(sharded(2), None, service) as second,
    ):
        assert (list(first), list(second)) == ([0, 1, 2, 3], [0, 1])
        with pytest.raises(ConfigError, match="runs only once"):
            SafeDataLoader2(sharded(4), None, first.reading_service)
    with pytest.raises(ConfigError, match="runs only once"):
        SafeDataLoader2(sharded(4), None, first.reading_service)


def test_a_service_outlives_a_sequence_that_it_was_part_of():
    service = MP(2)
    for _ in range(2):
        with SafeDataLoader2(sharded(3), None, SEQ(service)) as loader:
            assert list(loader) == [0, 1, 2]


def test_a_graph_that_cannot_be_split_is_an_error_even_without_the_lint():
    loader = SafeDataLoader2(InMainProcess(sharded(4)).zip(sharded(4)), None, MP(2), strictness="off")
    for _ in range(2):
        with pytest.raises(ConfigError, match="cannot be split"):
            iter(loader)
