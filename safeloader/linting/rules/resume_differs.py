"""A resume meets other samples than the saved run did, or other arguments.

A state holds a position, and checksums of the samples that led to it. If the same position now has other
samples before it, the rest of the epoch would repeat some and lose others, so the loader raises a
`StateError`. It does the same if the arguments of your own stages or functions have changed. Other content
in the same samples, as from an edited `map`, only gives a warning.

Example:

    class Files(IterDataPipe):
        def __iter__(self):
            yield from random.Random().sample(range(24), 24)

    pipe = Files()

Fix:

    pipe = IterableWrapper(range(24)).shuffle()

A source that never repeats itself, such as a queue or a stream that is resampled without a seed, cannot be
resumed exactly. Pass `rules={"resume-differs": "off"}` to go on from the same count of items.
"""

SEVERITY = "error"
