"""The division was left to your own code, and workers or ranks deliver the same samples.

Without a `sharding_filter`, the lint has to trust that a stage, hook or dataset of yours gives each worker
and rank its own share. The loader checks that by comparing their first items. They count as the same only if
every field and every whole path is equal, and the items differ from one another.

Example:

    class Rows(IterDataPipe):
        def __iter__(self):
            yield from range(24)

    pipe = Rows()

Fix:

    class Rows(IterDataPipe):
        def __iter__(self):
            yield from range(24)

    pipe = Rows().sharding_filter()

Workers that each have their own order are compared at the end of the epoch, if it has at most 2,048 samples,
or 8,192 after a built-in `shuffle`. Turning `missing-sharding` off turns this rule off too.
"""

SEVERITY = "error"
