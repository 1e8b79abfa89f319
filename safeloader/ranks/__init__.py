"""Keeps the data-parallel ranks in step."""
