"""Make torchdata importable, quietly, on every supported torch. This is our only global patch."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import warnings
from typing import Any, NoReturn

import torch
import torch.utils.data.datapipes.iter as torch_iter
import torch.utils.data.datapipes.utils.common as torch_common


class RoutedDecoder(torch.utils.data.IterDataPipe[Any]):
    """Stands in for the decoder that torch 2.16 removed and torchdata still imports."""

    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"torch {torch.__version__} has removed RoutedDecoder (.routed_decode). "
            "Decode with .map(your_function) instead."
        )


def import_torchdata() -> None:
    _require_dataloader2()
    if not hasattr(torch_iter, "RoutedDecoder"):
        vars(torch_iter)["RoutedDecoder"] = RoutedDecoder
        torch.utils.data.IterDataPipe.functions.setdefault("routed_decode", _routed_decode)
    vars(torch_common).setdefault("DILL_AVAILABLE", importlib.util.find_spec("dill") is not None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("torchdata.dataloader2")


def _routed_decode(*args: object, **kwargs: object) -> None:
    RoutedDecoder()


def _require_dataloader2() -> None:
    version = importlib.metadata.version("torchdata")
    if not (0, 7) <= tuple(int(part) for part in version.split(".")[:2]) < (0, 10):
        raise ImportError(
            f"safeloader needs torchdata 0.7.1 to 0.9 (0.10 removed DataLoader2), but {version} is "
            'installed. Run: python -m pip install "torchdata>=0.7.1,<0.10"'
        )
