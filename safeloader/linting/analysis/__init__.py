"""Facts about a plan that only the rules ask for."""
