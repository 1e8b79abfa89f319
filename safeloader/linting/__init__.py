"""Find what would make a pipeline duplicate, lose or mispair samples, before it runs."""

from safeloader.linting.adapter import Lint
from safeloader.linting.findings import Finding, Report
from safeloader.linting.targets import lint

__all__ = ["Finding", "Lint", "Report", "lint"]
