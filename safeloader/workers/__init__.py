"""The worker processes, as the main process starts, supervises and merges them."""
