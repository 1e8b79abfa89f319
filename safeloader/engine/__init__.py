"""Runs the stages of a plan in one process."""
