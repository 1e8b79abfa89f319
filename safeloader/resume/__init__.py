"""Epoch seeds, the position in an epoch, and the saved state's format."""
