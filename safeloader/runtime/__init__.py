"""Runs a pipeline under its reading service, and hands its items to the user."""
