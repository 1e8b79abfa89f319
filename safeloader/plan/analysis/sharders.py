"""The former home of `unshared_shuffles`."""

from safeloader.plan.analysis.order import unshared_shuffles as unshared_shuffles
