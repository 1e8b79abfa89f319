"""Stages that gather items into batches or groups, and take them apart."""

from collections.abc import Sequence
from typing import Any

from safeloader.stages.spec import ENDLESS, Role, Spec, same
from safeloader.upstream.api import iter_pipes, map_pipes


def batches(pipe: Any, inputs: Sequence[Any]) -> Any:
    if inputs[0] == ENDLESS:
        return ENDLESS
    return inputs[0] // pipe.batch_size if pipe.drop_last else -(-inputs[0] // pipe.batch_size)


SPECS = (
    Spec(iter_pipes.Batcher, "batch", Role.BATCH, batches, ignores_content=True, node="batch"),
    Spec(map_pipes.Batcher, "batch", Role.BATCH, batches),
    Spec(iter_pipes.BucketBatcher, "bucketbatch", Role.BATCH),
    Spec(iter_pipes.MaxTokenBucketizer, "max_token_bucketize", Role.BATCH),
    Spec(iter_pipes.DataFrameMaker, "dataframe", Role.BATCH),
    Spec(iter_pipes.UnBatcher, "unbatch", Role.UNBATCH, node="unbatch"),
    Spec(iter_pipes.Collator, "collate", Role.COLLATE, same, function="fn", node="map"),
    Spec(iter_pipes.Rows2Columnar, "rows2columnar", Role.COLLATE, same, node="plain"),
    Spec(iter_pipes.ParagraphAggregator, "lines_to_paragraphs", Role.GROUP),
    Spec(iter_pipes.WebDataset, "webdataset", Role.GROUP, node="webdataset", wraps_items=True),
    Spec(
        iter_pipes.Grouper,
        "groupby",
        Role.GROUP,
        wraps_items=True,
        read_ahead="buffer_size",
        renamed_arguments=lambda pipe: {"buffer_size": pipe.max_buffer_size},
    ),
)
