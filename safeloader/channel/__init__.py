"""Carries items and messages between processes: sockets, pickling and shared memory."""
