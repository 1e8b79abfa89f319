import pickle
import random
from itertools import chain

import numpy as np
import pytest
import torch

from safeloader import ConfigError, LoaderWarning, SafeDataLoader2, StateError, audit, lint, pack

from torchdata.datapipes.iter import IterableWrapper

from tests.pretraining.corpora import Calls, documents, pieces, plain, read
from tests.support import MP

BOTH = pytest.mark.parametrize("split", [True, False])


def packed(items, length, **options):
    return list(pack(IterableWrapper(items, deepcopy=False), length, **options))


@BOTH
def test_endless_empty_documents_are_an_error(split):
    pipe = pack(IterableWrapper([[]] * 1000).cycle(), 4, split=split)
    with (
        SafeDataLoader2(pipe, strictness="off") as loader,
        pytest.raises(ConfigError, match="without a token"),
    ):
        next(iter(loader))


def test_a_bfloat16_field_becomes_float32():
    (row,) = packed([{"input_ids": [1, 2], "weights": torch.tensor([0.5, 2], dtype=torch.bfloat16)}], 3)
    assert (row["weights"].dtype, row["weights"].tolist()) == (torch.float32, [0.5, 2, 0])


def test_documents_are_cut_across_rows_and_only_the_last_row_is_padded():
    assert plain(packed([[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10]], 4, pad=-1)) == [
        {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 2, 0]},
        {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 2, 3]},
        {"input_ids": [9, 10, -1, -1], "position_ids": [0, 0, 0, 1]},
    ]
    assert len(packed([[1, 2], [3, 4]], 2)) == 2
    assert packed([], 2) == []


@BOTH
@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, lambda tokens: np.array(tokens, np.uint16)])
def test_tokens_of_any_type_become_int64(kind, split):
    (row,) = packed([kind([1, 2]), kind([3])], 3, split=split)
    assert row["input_ids"].tolist() == [1, 2, 3]
    assert {each.dtype for each in row.values()} == {torch.int64}


@BOTH
def test_each_field_of_a_dict_has_its_own_padding_and_no_attention_mask_is_left(split):
    document = {"input_ids": [5, 6], "labels": [-100, 6], "weight": [0.5, 1], "attention_mask": [1, 1]}
    (row,) = packed([document], 3, split=split, pad=9)
    assert plain([row]) == [
        {"input_ids": [5, 6, 9], "labels": [-100, 6, -100], "weight": [0.5, 1, 0], "position_ids": [0, 1, 0]}
    ]
    assert row["weight"].dtype == torch.float32


@BOTH
def test_a_source_may_use_its_array_again(split):
    def refill(number, array=np.zeros(2, np.int64)):  # noqa: B008
        array[:] = number
        return array

    (row,) = pack(IterableWrapper([1, 2]).map(refill), 4, split=split)
    assert row["input_ids"].tolist() == [1, 1, 2, 2]


@BOTH
@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"max_skipped": 1}], ids=str)
def test_every_token_arrives_once_with_workers(split, options):
    texts = documents(700)
    pipe = pack(IterableWrapper(texts).sharding_filter(), 32, split=split)
    rows, _ = read(pipe, service=MP(2, "fork"), **options)
    found = [piece for row in rows for piece in pieces(row) if piece[0]]
    assert sorted(chain(*found)) == list(chain(*texts))
    assert {row["input_ids"].shape for row in rows} == {(32,)}
    assert sum(0 in row["input_ids"] for row in rows) <= 2 if split else sorted(found) == texts


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator: generator.lognormvariate(5.5, 1),
        lambda generator: generator.lognormvariate(6.3, 0.6),
        lambda generator: generator.expovariate(1 / 500),
        lambda generator: generator.uniform(1, 2048),
        lambda generator: generator.uniform(1, 6),
    ],
)
def test_whole_documents_need_under_three_percent_of_padding(draw):
    generator, ones = random.Random(0), np.ones(2048, np.int64)
    sizes = [min(int(draw(generator)) + 1, 2048) for _ in range(20_000)]
    rows = sum(1 for _ in pack(IterableWrapper(sizes).map(lambda size: ones[:size]), 2048, split=False))
    assert sum(sizes) > 0.97 * 2048 * rows


def test_a_document_that_is_too_long_is_an_error_that_can_be_skipped():
    pipe = pack(IterableWrapper([[1, 2], [3] * 5, [4, 5]]), 4, split=False)
    with pytest.raises(ValueError, match=r"(?s)has 5 tokens.*rows of 4.*the stage pack"):
        read(pipe)
    with SafeDataLoader2(pipe, max_skipped=1) as loader, pytest.warns(LoaderWarning, match="has 5 tokens"):
        assert [row["input_ids"].tolist() for row in loader] == [[1, 2, 4, 5]]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("text", "a str as 'input_ids'"),
        ([0.5], "type float64"),
        ([[1, 2]], r"shape \(1, 2\)"),
        ({"text": "a"}, "Tokenize it first"),
        ({"input_ids": [1], "url": "a"}, "a str as 'url'. Remove it"),
        ({"input_ids": [1], "labels": [1, 2]}, "'labels' has 2 values"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "padded already"),
        ({"input_ids": [1], "labels": [1]}, "the same fields"),
    ],
)
def test_a_bad_document_is_named(document, message):
    with pytest.raises(ValueError, match=message):
        packed([[1], document], 4)


@pytest.mark.parametrize(
    "bad", [{"length": 0}, {"length": 2.0}, {"split": 1}, {"pad": None}, {"documents": [[1]]}]
)
def test_a_bad_argument_is_refused(bad):
    with pytest.raises(ConfigError):
        pack(**{"documents": IterableWrapper([]), "length": 4} | bad)


@BOTH
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_gives_the_same_rows(split, workers):
    pipe = pack(IterableWrapper(documents(1500, 40 if split else 16)).sharding_filter(), 16, split=split)
    rows, _ = read(pipe, service=MP(workers, "fork"))
    for stop in 1, 40, 600, len(rows) - 1:
        _, state = read(pipe, stop, MP(workers, "fork"))
        assert plain(read(pipe, None, MP(workers, "fork"), state)[0]) == plain(rows[stop:])


@BOTH
def test_a_resume_seeks(split, tmp_path):
    calls = Calls(tmp_path / "calls")
    pipe = pack(IterableWrapper(documents(6000, 16)).map(calls.note), 16, split=split)
    rows, _ = read(pipe, 2810)
    _, state = read(pipe, 2800, marks=(2000, 2700))
    calls.reset()
    assert plain(read(pipe, 10, state=state)[0]) == plain(rows[2800:])
    assert calls.count() < 2500
    assert len(pickle.dumps(state)) < 8000


def test_the_state_does_not_grow_with_the_document_that_is_being_cut():
    tokens = np.random.default_rng(0).integers(50_000, size=1_000_000)
    pipe = pack(IterableWrapper([tokens], deepcopy=False), 8)
    _, state = read(pipe, 300)
    assert len(pickle.dumps(state)) < 6000
    assert read(pipe, 1, state=state)[0][0]["input_ids"].tolist() == tokens[2400:2408].tolist()


@BOTH
@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_resume_skips_the_same_documents(split):
    texts = [text if number % 400 else "text" for number, text in enumerate(documents(2000, 16))]

    def rows_after(stop):
        with SafeDataLoader2(pack(IterableWrapper(texts), 16, split=split), max_skipped=5) as loader:
            first = [row for _, row in zip(range(stop), loader, strict=False)]
            loader.load_state_dict(loader.state_dict(include_datapipe=False))
            return plain([*first, *loader]), len(loader.skipped)

    assert rows_after(300) == rows_after(700) == (rows_after(0)[0], 5)


def test_a_state_of_another_length_is_refused():
    _, state = read(pack(IterableWrapper(documents(9)), 4), 1)
    with pytest.raises(StateError, match="argument length"):
        read(pack(IterableWrapper(documents(9)), 5), state=state)


@BOTH
def test_the_lint_and_the_audit_understand_it(split):
    source = IterableWrapper(documents(300)).shuffle().sharding_filter()
    pipe = pack(source, 32, split=split).batch(4).collate()
    assert not lint(pipe, MP(2)).findings
    report = audit(pipe, MP(2, "fork"))
    assert report.ok, report


@BOTH
@pytest.mark.soak
def test_a_packed_row_gives_each_document_the_logits_that_it_gets_alone(split):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    texts = [torch.randint(1, 50, (size,)) for size in (5, 9, 1, 7, 12, 3)]
    texts = [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in texts]
    (batch,) = pack(IterableWrapper(texts), 20, split=split).batch(2).collate()

    with torch.no_grad():
        logits = model(**batch, use_cache=False).logits
        for number, together in enumerate(logits):
            row = {name: each[number] for name, each in batch.items()}
            alone = [model(torch.tensor([piece])).logits[0] for piece in pieces(row)]
            assert len(alone) > 1
            torch.testing.assert_close(together, torch.cat(alone), atol=1e-5, rtol=1e-4)
