"""The code that runs inside a worker or the dispatcher."""
