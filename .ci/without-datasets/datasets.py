"""Hides Hugging Face's datasets, which torchdata would import in every process that a test starts."""

raise ImportError("A test that needs datasets belongs in the list of heavy ones in .ci/dev.")
