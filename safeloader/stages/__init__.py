"""What we know about each built-in stage class: one `Spec` each, in a table by family."""

from safeloader.stages.spec import ENDLESS, Role, Spec
from safeloader.stages.table import SPECS, has_method, register, spec_of

__all__ = ["ENDLESS", "SPECS", "Role", "Spec", "has_method", "register", "spec_of"]
