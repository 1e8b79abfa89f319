"""One rule in each module, named after the mistake that it finds."""
