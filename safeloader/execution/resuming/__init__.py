"""Marks of where a stream is: making them, keeping them, and seeking to one."""
