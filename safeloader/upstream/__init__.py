"""The one place that imports torchdata, or names private parts of torch and torchdata."""

from safeloader.upstream.repair import import_torchdata

import_torchdata()
