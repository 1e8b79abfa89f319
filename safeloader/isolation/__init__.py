"""The loader's own copy of a pipeline, and what cannot be copied or pickled."""
