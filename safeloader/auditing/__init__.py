"""Run a pipeline as it will be run, and compare what arrives with a plain serial pass."""

from safeloader.auditing.engine import audit
from safeloader.auditing.report import AuditReport

__all__ = ["AuditReport", "audit"]
