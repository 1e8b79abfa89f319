"""The pipeline as data: stages, edges, and each stage's role, process and length."""
