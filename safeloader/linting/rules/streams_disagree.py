"""Workers or ranks do not bring a sharder the same samples in the same order.

`sharding_filter` keeps every n-th item, so all workers and ranks have to read the same sequence. If they do
not, about a quarter of the samples arrive twice and as many never. The loader compares what sources,
`flatmap` and your own stages give before the sharder, and how many items each `filter` keeps. It looks at the
first hundred items or so, and then at a share of them. Noise in a `map`, noise beside a key or a label, and
another root folder on each host are all accepted. So a `map` must not decide the order. If one shuffles a
list that `unbatch` takes apart, that shows only for lists of up to about 1,000 samples.

Example:

    class Files(IterDataPipe):
        def __iter__(self):
            yield from random.Random().sample(range(24), 24)

    pipe = Files().sharding_filter()

Fix:

    class Files(IterDataPipe):
        def __iter__(self):
            yield from random.sample(range(24), 24)

    pipe = Files().sharding_filter()

The fix works because the loader [shares the global generators](stages.md#random-numbers) before a sharder.

Lists, folders and numbers of workers that differ between ranks are refused before the first batch. Under
`uneven_ranks="keep"` the ranks meet only in `iter(loader)`, so they compare what they have read when the next
epoch begins.
"""

SEVERITY = "error"
