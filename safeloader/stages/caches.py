"""Stages that keep items in memory or on disk."""

from safeloader.stages.spec import Role, Spec, same
from safeloader.upstream import internals
from safeloader.upstream.api import iter_pipes, map_pipes

SPECS = (
    Spec(iter_pipes.InMemoryCacheHolder, "in_memory_cache", Role.CACHE, same, ignores_content=True),
    Spec(map_pipes.InMemoryCacheHolder, "in_memory_cache", Role.PASS, same),
    Spec(iter_pipes.OnDiskCacheHolder, "on_disk_cache", Role.PASS, requires="portalocker"),
    Spec(iter_pipes.EndOnDiskCacheHolder, "end_caching", Role.TRANSFORM),
    # on_disk_cache and end_caching add these.
    Spec(internals.CacheMemoryCell, "memory_cell", Role.PASS),
    Spec(internals.CacheFulfiller, "FulfilledPromises", Role.PASS),
    Spec(internals.CacheWaiter, "WaitPendingCacheItem", Role.PASS),
    Spec(internals.CacheListReader, "ExtractFilesFromList", Role.EXPAND),
)
