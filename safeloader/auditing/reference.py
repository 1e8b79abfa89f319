"""Work out from serial passes what an epoch should bring, and how far that can be known."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from safeloader.auditing.running.multisets import copies_ceiling, digests_in, same_samples
from safeloader.auditing.running.passes import Passes
from safeloader.auditing.running.records import Parallelism, PassConfig


@dataclass(frozen=True)
class Reference:
    """What each epoch should bring."""

    source: PassConfig  # The pass that it comes from.
    epochs: list[Tensor] | None  # The samples of each epoch, if they are certain.
    counts: tuple[int, ...] = ()  # If they are not: their number in each serial pass.
    most_copies: int | None = None  # Though they are not certain, none should come more often.
    random: bool = False  # The serial passes differ.
    limited: bool = False  # The limit ended them.
    skipped: int = 0  # What `max_skipped` left out of one.


def serial_config(run: PassConfig) -> PassConfig:
    # Reading further than the run shows whether the data begins to repeat itself near the limit.
    return PassConfig(
        Parallelism.SERIAL,
        run.seed,
        2 * run.limit,
        whole_batches=run.whole_batches,
        single_batches=run.single_batches,
        taps=run.taps,
    )


def reference_for(
    run: PassConfig, passes: Passes, trials: int, *, may_use_one_worker: bool = True
) -> Reference:
    """`trials` is the number of times that each kind of randomness is varied, to see whether it matters."""
    serial = serial_config(run)
    deliveries = list(passes.run(serial).epochs[0])
    first = digests_in(deliveries)

    def differs(*, shared: bool) -> bool:
        for trial in range(1, trials + 1):
            deliveries.extend(passes.run(replace(serial, noise=trial, shared_noise=trial * shared)).epochs[0])
            if not same_samples(first, digests_in(deliveries[-1:])):
                return True
        return False

    def ceiling() -> int | None:
        return copies_ceiling(digests_in([delivery]) for delivery in deliveries)

    if not differs(shared=True) and not deliveries[0].limited:
        return Reference(serial, [first] * run.epochs)
    if any(delivery.limited for delivery in deliveries):
        # Other shuffles would bring other samples within the limit, so only the rest of chance is varied.
        redrawn = replace(serial, noise=1, same_shuffles=True)
        keyless = passes.pipeline.key is None
        random = keyless and not same_samples(first, digests_in(passes.run(redrawn).epochs[0]))
        most_copies = 1 if ceiling() == 1 else None  # A higher one may come from the limit.
        return Reference(serial, None, most_copies=most_copies, random=random, limited=True)
    if not differs(shared=False) and passes.pipeline.classic_workers is None and may_use_one_worker:
        # A shuffle before the sharder picks the samples, as in `shuffle().header(8)`.
        one_worker = replace(serial, parallelism=Parallelism.ONE_WORKER, epochs=run.epochs)
        return Reference(one_worker, [digests_in(epoch) for epoch in passes.run(one_worker).epochs])
    for trial in range(1, trials + 1):
        deliveries.extend(passes.run(replace(serial, noise=trial, shared_noise=trial)).epochs[0])
    counts = tuple(len(delivery.digests) for delivery in deliveries)
    # Random content can be equal by chance, but keys name samples.
    return Reference(serial, None, counts, None if passes.pipeline.key is None else ceiling(), random=True)
