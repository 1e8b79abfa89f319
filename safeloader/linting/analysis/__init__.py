"""Facts about a flow that more than one rule needs."""
