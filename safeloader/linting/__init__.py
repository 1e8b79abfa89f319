"""Find what would make a pipeline duplicate, lose or mispair samples, before it runs."""

from safeloader.linting.engine import Lint, lint
from safeloader.linting.findings import Finding, Report

__all__ = ["Finding", "Lint", "Report", "lint"]
