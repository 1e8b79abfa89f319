"""A drop-in DataLoader2 that delivers every sample once, never hangs and resumes exactly.

Import this package before torchdata: it repairs torchdata's import on current PyTorch.
"""

from safeloader.auditing import AuditReport, audit
from safeloader.datasets import from_dataset
from safeloader.errors import (
    ConfigError,
    IsolationError,
    LintError,
    LintWarning,
    LoaderTimeoutError,
    LoaderWarning,
    RankError,
    SafeLoaderError,
    StateError,
    UnfinishedEpochError,
    WorkerError,
)
from safeloader.linting import Finding, Lint, Report, lint
from safeloader.loader import SafeDataLoader2
from safeloader.profiling import Profile, profile
from safeloader.runtime.iterator import Stats
from safeloader.sources.files import from_files
from safeloader.sources.mix import mix
from safeloader.sources.pack import pack
from safeloader.upstream.api import (
    Adapter,
    CacheTimeout,
    CheckpointableReadingServiceInterface,
    DataLoader2Iterator,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    PauseIteration,
    ReadingServiceInterface,
    SequentialReadingService,
    Shuffle,
)

DataLoader2 = SafeDataLoader2

__all__ = [
    "Adapter",
    "AuditReport",
    "CacheTimeout",
    "CheckpointableReadingServiceInterface",
    "ConfigError",
    "DataLoader2",
    "DataLoader2Iterator",
    "DistributedReadingService",
    "Finding",
    "InProcessReadingService",
    "IsolationError",
    "Lint",
    "LintError",
    "LintWarning",
    "LoaderTimeoutError",
    "LoaderWarning",
    "MultiProcessingReadingService",
    "PauseIteration",
    "Profile",
    "RankError",
    "ReadingServiceInterface",
    "Report",
    "SafeDataLoader2",
    "SafeLoaderError",
    "SequentialReadingService",
    "Shuffle",
    "StateError",
    "Stats",
    "UnfinishedEpochError",
    "WorkerError",
    "audit",
    "from_dataset",
    "from_files",
    "lint",
    "mix",
    "pack",
    "profile",
]
