"""The worker processes: starting, supervising and merging them, and the loop that each one runs."""
