"""A pipeline as data: its graph, and each stage's spec, process, shard and length."""
