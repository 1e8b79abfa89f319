"""A pipeline as data: the stage table, the graph, and the plan of how it will be run."""
