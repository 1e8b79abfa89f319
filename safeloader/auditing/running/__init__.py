"""Run one pass over a pipeline in processes of its own, and record digests of what it yields."""
