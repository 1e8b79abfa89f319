"""Adapters for training frameworks. Each framework is imported only by the module that is named after it."""

from safeloader.integrations.position import LoaderState

__all__ = ["LoaderState"]
